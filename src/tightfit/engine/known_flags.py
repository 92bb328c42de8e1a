"""The flags that llama.cpp has, and those that it had."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tightfit.settings import KNOBS


@dataclass(frozen=True)
class KnownFlag:
    on: tuple[str, ...]
    off: tuple[str, ...]
    values: int
    variable: str
    instead: str | None = None  # what to do, if current builds refuse it

    @property
    def name(self) -> str:
        return self.on[-1]

    @property
    def setting(self) -> str | None:
        return next((name for name, knob in KNOBS.items() if {*knob.spellings} & {*self.on}), None)


_GONE = "Leave it out."
_REMOVED = {
    "--mmap / --no-mmap; 0; LLAMA_ARG_MMAP": "Leave it out, or write --load-mode mmap or none.",
    "--mlock; 0; LLAMA_ARG_MLOCK": "Write --load-mode mlock.",
    "-dio --direct-io / -ndio --no-direct-io; 0; LLAMA_ARG_DIO": "Write --load-mode dio.",
    "--draft --draft-n --draft-max; 1; LLAMA_ARG_DRAFT_MAX": "Write --spec-draft-n-max.",
    "--draft-min --draft-n-min; 1; LLAMA_ARG_DRAFT_MIN": "Write --spec-draft-n-min.",
    "-cd --ctx-size-draft; 1; LLAMA_ARG_CTX_SIZE_DRAFT": _GONE,
    "--spec-ngram-size-n; 1;": "Name the type, as in --spec-ngram-simple-size-n.",
    "--spec-ngram-size-m; 1;": "Name the type, as in --spec-ngram-simple-size-m.",
    "--spec-ngram-min-hits; 1;": "Name the type, as in --spec-ngram-simple-min-hits.",
    "-cpent --checkpoint-every-n-tokens; 1;": "See --checkpoint-min-step.",
    "-dt --defrag-thold; 1; LLAMA_ARG_DEFRAG_THOLD": _GONE,
    "-mv --model-vocoder; 1;": _GONE,
    "-hfv -hfrv --hf-repo-v; 1;": _GONE,
    "-hffv --hf-file-v; 1;": _GONE,
    "--tts-use-guide-tokens; 0;": _GONE,
}


def _flags() -> Iterator[KnownFlag]:
    table = Path(__file__).with_name("llama_flags.txt").read_text(encoding="utf-8")
    current = dict.fromkeys(line for line in table.splitlines() if not line.startswith("#"))
    for line, instead in (current | _REMOVED).items():
        spellings, values, variable = line.split(";")
        on, _, off = spellings.partition("/")
        yield KnownFlag(
            tuple(on.split()), tuple(off.split()), int(values), variable.strip(), instead
        )


SPELLINGS = {spelling: flag for flag in _flags() for spelling in (*flag.on, *flag.off)}
VARIABLES = {flag.variable: flag for flag in SPELLINGS.values() if flag.variable}


def is_off(value: str) -> bool:
    return value.lower() in ("off", "disabled", "false", "0")
