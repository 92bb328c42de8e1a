"""Findings from an engine's log."""

import re
from collections.abc import Iterator, Sequence

from tightfit.doctor.finding import Finding
from tightfit.doctor.secrets import quotable
from tightfit.doctor.symptoms import SYMPTOMS
from tightfit.engine.failures import SIGNATURES, Signature

_PREFIX = re.compile(
    r"\s*(?:(?:[A-Z][a-z]{2} +\d+ [\d:.]+|\d{4}-\d\d-\d\dT\S+) \S+ [\w.@-]+\[\d+\]:"  # the journal
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]?|\d\d:\d\d:\d\d[\d.]*"
    r"|[\d.]+ [A-Z](?= )|\[[^\]\n]{1,40}\]|[\w.-]+ +\||stderr F|>)\s*"
)
_ENGINE_LINE = re.compile(
    r"(?:llama_|ggml_|gguf_|common_|load_|print_info|system_info|sched_)\w*: |(?:srv|slot) +\w+: "
    r"|(?:build|main|build_info|ninfer-serve): |KV capacity \w+ resolved="
)
_SCRIPT_ENDINGS = (".sh", ".bat", ".cmd", ".ps1", ".ini", ".yaml", ".yml", ".service")
_SPOKEN = re.compile(r"(?i)\s*(#|;|::|rem |echo |grep |write-host )")
# What an engine goes on to say after a failure with a more telling cause.
_AFTERMATH = {
    "out-of-ram": ("out-of-vram",),
    "bad-model-file": ("out-of-vram", "out-of-ram", "engine-too-old", "wrong-cuda-build"),
    "engine-aborted": tuple(each.code for each in SIGNATURES if each.code != "engine-aborted"),
}
_HARMLESS = re.compile(r"of pinned memory|failed to mlock")
_LONGEST_LINE, _LONGEST_QUOTE = 4000, 240


def is_log(text: str, ending: str) -> bool:
    if ending.lower() in _SCRIPT_ENDINGS or text.startswith("#!"):
        return False
    lines = _bare_lines(text)
    return any(map(_ENGINE_LINE.match, lines)) or any(_findings(lines))


def log_findings(text: str) -> list[Finding]:
    found: dict[str, Finding] = {}
    for finding in _findings(_bare_lines(text)):
        found.setdefault(finding.code, finding)
    return [each for each in found.values() if not found.keys() & _AFTERMATH.get(each.code, ())]


def _bare_lines(text: str) -> list[str]:
    lines = []
    for line in text.split("\n"):
        line = "" if _SPOKEN.match(line) else line[:_LONGEST_LINE]
        for _ in range(4):
            if not (prefix := _PREFIX.match(line)):
                break
            line = line[prefix.end() :]
        lines.append(line.strip())
    return lines


def _findings(lines: Sequence[str]) -> Iterator[Finding]:
    text = "\n".join("" if _HARMLESS.search(line) else line for line in lines)
    explained: set[int] = set()  # as for the supervisor, a line's first signature wins
    for signature in SIGNATURES:
        places = [_line_start(text, each) for each in re.finditer(signature.pattern, text, re.M)]
        if fresh := [place for place in places if place not in explained]:
            yield _failure(signature, *_line_at(text, fresh[0]))
        explained.update(places)
    for symptom in SYMPTOMS:
        matches = [each for each in re.finditer(symptom.pattern, text, re.M) if symptom.holds(each)]
        if matches:
            number, line = _line_at(text, _line_start(text, matches[0]))
            times = f" ({len(matches):,} such lines)" if len(matches) > 1 else ""
            quote = f" It said: {line}{times}" if symptom.quoted else ""
            yield Finding(
                symptom.code, symptom.severity, symptom.cause + quote, symptom.fix, number
            )


def _failure(signature: Signature, number: int, line: str) -> Finding:
    # A refused word that is no flag may be a part of a key.
    line = re.sub(r"(?<=argument: )[^-\s].*", "...", line)
    fix = signature.in_scripts or signature.fix
    return Finding(signature.code, "error", f"{signature.cause} It said: {line}", fix, number)


def _line_start(text: str, match: re.Match[str]) -> int:
    return text.rfind("\n", 0, match.start()) + 1


def _line_at(text: str, start: int) -> tuple[int, str]:
    line = text[start : start + _LONGEST_LINE].partition("\n")[0]
    return text.count("\n", 0, start) + 1, quotable(line)[:_LONGEST_QUOTE]
