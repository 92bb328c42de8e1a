"""Carry a checkpoint's tokens, special tokens and chat template over to the GGUF."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from tightfit.model.convert.files import (
    CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    damaged,
    read_json,
    reading,
    unconvertible,
)
from tightfit.model.convert.splitting import SPACE_MARK, byte_level_name, sentencepiece_prefix

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Some checkpoints forget to flag their chat markers, which would then be printed in answers.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<pad>|<mask>")

Tokens = dict[int, tuple[str, TokenType]]


def add_vocabulary(writer: GGUFWriter, folder: Path, size: int) -> None:
    path = folder / TOKENIZER
    if not path.is_file():
        raise unconvertible(str(folder), f"it has no {TOKENIZER}")
    tokenizer = read_json(path)
    late_tokens = _tokens_added_by_config(folder / TOKENIZER_CONFIG)
    with reading(path):
        model = tokenizer["model"]
        is_bpe = model.get("type", "BPE") == "BPE"
        splitting = byte_level_name(tokenizer)
        if is_bpe and splitting:
            tokens = _byte_level(writer, model, splitting)
        elif is_bpe and (prefix := sentencepiece_prefix(tokenizer)) is not None:
            tokens = _sentencepiece(writer, model, prefix, size)
        else:
            raise unconvertible(
                str(folder),
                f"its {TOKENIZER} splits text in a way that tightfit does not know, and a guess "
                "would silently make the model worse",
            )
        tokens |= late_tokens
        tokens |= {token["id"]: _added(token) for token in tokenizer.get("added_tokens", ())}
        if not splitting and (unknown := model.get("unk_token")) in model["vocab"]:
            tokens[model["vocab"][unknown]] = (unknown, TokenType.UNKNOWN)
        # An added token beyond the embeddings, often a pad, is harmless to leave out.
        rows = [tokens.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
        if (needed := max(model["vocab"].values()) + 1) > size:
            raise damaged(path, f"it has {needed:,} tokens, and the model only {size:,}")
        writer.add_token_list([text.encode() for text, _ in rows])
        writer.add_token_types([kind for _, kind in rows])
    _add_special(writer, folder, size, byte_level=splitting is not None)


def _byte_level(writer: GGUFWriter, model: Mapping[str, Any], splitting: str) -> Tokens:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_merges([" ".join(pair).encode() for pair in _merges(model)])
    return {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}


def _sentencepiece(writer: GGUFWriter, model: Mapping[str, Any], prefix: bool, size: int) -> Tokens:
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(prefix)
    # The engine joins the pair that makes the best-scored token, so the scores rank the merges.
    merges = _merges(model)
    scores = [-float(len(merges))] * size
    for rank, pair in reversed(list(enumerate(merges))):
        if (index := model["vocab"]["".join(pair)]) < size:
            scores[index] = -float(rank)
    writer.add_token_scores(scores)
    return {
        index: (text, TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, index in model["vocab"].items()
    }


def _merges(model: Mapping[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    if not (merges := [(left, right) for left, right in pairs]):
        raise ValueError("the list of merges is empty")
    return merges


def _tokens_added_by_config(path: Path) -> Tokens:
    with reading(path):
        added = read_json(path).get("added_tokens_decoder", {}) if path.exists() else {}
        return {int(index): _added(token) for index, token in added.items()}


def _added(token: Mapping[str, Any]) -> tuple[str, TokenType]:
    text = token["content"]
    if _MARKER.fullmatch(text) or token.get("special"):
        return text, TokenType.CONTROL
    return text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED  # matched against raw text


def _add_special(writer: GGUFWriter, folder: Path, size: int, byte_level: bool) -> None:
    with reading(folder / f"{TOKENIZER_CONFIG} or the chat template"):
        special = SpecialVocab(folder, n_vocab=size)
        if byte_level:  # else the name of the splitting would decide
            special.add_special_token.setdefault("bos", False)
        match read_json(folder / CONFIG).get("eos_token_id"):
            case [int(first), *_] if 0 <= first < size:  # SpecialVocab reads no lists
                special.special_token_ids.setdefault("eos", first)
        special.add_to_gguf(writer, quiet=True)
