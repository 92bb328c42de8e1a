"""Name the engine's way of splitting text that equals the one in tokenizer.json.

A GGUF holds only that name. A wrong one loads and runs, and quietly makes the model worse.
"""

from collections.abc import Mapping
from typing import Any

SPACE_MARK = "\u2581"

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = "|".join((_CONTRACTIONS, _WORD, r"\p{N}{1,3}", _MARKS, _SPACES))
_ONE_DIGIT = "|".join((_CONTRACTIONS, _WORD, r"\p{N}", _MARKS, _SPACES))

# By the steps that split, and whether a word found whole in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_THREE_DIGITS,), True): "llama-bpe",
    ((_THREE_DIGITS,), False): "smaug-bpe",
    ((_ONE_DIGIT,), False): "qwen2",
}


def byte_level_name(tokenizer: Mapping[str, Any]) -> str | None:
    """The value for `tokenizer.ggml.pre`, or None if this is no byte-level BPE that we know."""
    model, steps = tokenizer["model"], _steps(tokenizer, "pre_tokenizer")
    if (
        model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
        or not any(step["type"] == "ByteLevel" for step in steps)
        # The engine normalises nothing. Nearly all text is in NFC as it comes.
        or any(step["type"] != "NFC" for step in _steps(tokenizer, "normalizer"))
    ):
        return None
    splits = tuple(filter(None, map(_describe, steps)))
    return _NAMES.get((splits, bool(model.get("ignore_merges"))))


def sentencepiece_prefix(tokenizer: Mapping[str, Any]) -> bool | None:
    """Whether a space is put before the text, or None if this is not SentencePiece's BPE."""
    if not tokenizer["model"].get("byte_fallback"):
        return None
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    steps = _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    if steps == [mark_spaces]:
        return False
    if steps == [{"type": "Prepend", "prepend": SPACE_MARK}, mark_spaces]:
        return True
    match steps:
        case [{"type": "Metaspace", "replacement": mark, "split": False} as step]:
            return step.get("prepend_scheme") != "never" if mark == SPACE_MARK else None
    return None


def _steps(tokenizer: Mapping[str, Any], stage: str) -> list[dict[str, Any]]:
    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        parts = step.get("pretokenizers") or step.get("normalizers") or ()
        return [leaf for part in parts for leaf in flatten(part)]

    return flatten(tokenizer[stage]) if tokenizer.get(stage) else []


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else ""
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            keeps_matches = (("Isolated", False), ("Removed", True))
            if (step["behavior"], step.get("invert", False)) in keeps_matches:
                return pattern
    return "unknown"
