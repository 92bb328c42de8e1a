"""Findings from an engine's log."""

import re
from collections.abc import Iterator, Sequence

from tightfit.doctor.finding import Finding
from tightfit.doctor.secrets import quotable
from tightfit.doctor.symptoms import SYMPTOMS
from tightfit.engine.failures import SIGNATURES, Signature
from tightfit.ninfer import failures as ninfer
from tightfit.ninfer.rules import SAVINGS
from tightfit.units import format_size

_PREFIX = re.compile(
    r"(?:\s*(?:(?:[A-Z][a-z]{2} +\d+ [\d:.]+|\d{4}-\d\d-\d\dT\S+) \S+ [\w.@-]+\[\d+\]:"  # journal
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]?|\d\d:\d\d:\d\d[\d.]*"
    r"|[\d.]+ [A-Z](?= )|\[[^\]\n]{1,40}\]|[\w.-]+ +\||stderr F|>)){0,4}+"
)
_ENGINE_LINE = re.compile(
    r"(?:llama_|ggml_|gguf_|common_|load_|print_info|system_info|sched_)\w*: |(?:srv|slot) +\w+: "
    r"|build: +b?\d|(?:main|build_info|ninfer-serve): |KV capacity \w+ resolved="
    r'|\{.*"schema_version"'
)
_SCRIPT_ENDINGS = (".sh", ".bat", ".cmd", ".ps1", ".ini", ".yaml", ".yml", ".service")
_SPOKEN = re.compile(r"(?i)\s*(#|;|::|rem )|(.*?[|&;] *|\s*)(echo|grep|write-host) ")
# What an engine goes on to say after a failure with a more telling cause.
_AFTERMATH = {
    "out-of-ram": ("out-of-vram",),
    "bad-model-file": ("out-of-vram", "out-of-ram", "engine-too-old", "wrong-cuda-build"),
    "engine-aborted": tuple({each.code for each in SIGNATURES} - {"engine-aborted"} | {"killed"}),
}
_HARMLESS = re.compile(r"of pinned memory|failed to mlock|\[req (?!.*cudaError)")
_IN_NINFERS_FLAGS = {
    "out-of-vram": f"{SAVINGS} `tightfit serve` reads this error, and gives up the least.",
    "cuda-graphs": "Add --no-cuda-graph.",
    "removed-flag": "Give `tightfit doctor` the script, to learn which.",
    "engine-aborted": "Read the lines before it.",
}
_LONGEST_LINE, _LONGEST_QUOTE = 4000, 240
_LONGEST_SCRIPT = 500  # lines


def log_findings(text: str, ending: str) -> list[Finding] | None:
    """None if it is no log. `ending` is that of the file's name."""
    if ending.lower() in _SCRIPT_ENDINGS or text.startswith("#!"):
        return None
    lines = ["" if _SPOKEN.match(line) else line for line in map(_shortened, text.split("\n"))]
    bare = [_PREFIX.sub("", line, count=1).strip() for line in lines]
    found: dict[str, Finding] = {}
    for finding in (*_failures(lines, bare), *_symptoms(bare)):
        found.setdefault(finding.code, finding)
    if not (found or any(map(_ENGINE_LINE.match, bare))):
        return None
    return [each for each in found.values() if not found.keys() & _AFTERMATH.get(each.code, ())]


def before_the_log(text: str, findings: Sequence[Finding]) -> str:
    """Where a post or a terminal has the script that led to it."""
    end = min((each.line - 1 for each in findings if each.line), default=_LONGEST_SCRIPT)
    lines = text.split("\n", _LONGEST_SCRIPT)[: min(end, _LONGEST_SCRIPT)]
    bare = (_PREFIX.sub("", _shortened(line), count=1).strip() for line in lines)
    return "\n".join(lines[: next((at for at, x in enumerate(bare) if _ENGINE_LINE.match(x)), end)])


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} {line[-half:]}"


def _failures(lines: Sequence[str], bare: Sequence[str]) -> Iterator[Finding]:
    """As in the server, a line's first signature wins. NInfer's take in its prefix."""
    explained: set[int] = set()
    for signatures, searched in ((ninfer.SIGNATURES, lines), (SIGNATURES, bare)):
        for signature in signatures:
            search = re.compile(signature.pattern).search
            hits = {at for at, x in enumerate(searched) if search(x) and not _HARMLESS.search(x)}
            if hits := hits - explained:
                yield _failure(signature, min(hits) + 1, bare[min(hits)])
            explained |= hits


def _failure(signature: Signature, number: int, line: str) -> Finding:
    cause, fix = signature.cause, signature.in_scripts or signature.fix
    if signature in ninfer.SIGNATURES:
        fix = _IN_NINFERS_FLAGS.get(signature.code, fix)
    if short := ninfer.read_shortfall(line):
        cause += f" It is {format_size(short.needed - short.available)} short."
    # A refused word that is no flag may be a part of a key.
    line = re.sub(r"((?:argument|option): )[^-\s].*", r"\1...", line)
    return Finding(signature.code, "error", f"{cause} It said: {_quote(line)}", fix, number)


def _symptoms(lines: Sequence[str]) -> Iterator[Finding]:
    text = "\n".join(lines)
    for symptom in SYMPTOMS:
        if matches := list(filter(symptom.holds, re.finditer(symptom.pattern, text, re.M))):
            at = text.count("\n", 0, matches[0].start())
            times = f" ({len(matches):,} such lines)" if len(matches) > 1 else ""
            message = symptom.cause + f" It said: {_quote(lines[at])}{times}" * symptom.quoted
            yield Finding(symptom.code, symptom.severity, message, symptom.fix, at + 1)


def _quote(line: str) -> str:
    return quotable(line)[:_LONGEST_QUOTE]
