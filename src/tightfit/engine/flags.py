"""Settings as llama-server's flags, in the spelling that a given build understands."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tightfit.errors import BadInput
from tightfit.knob import Knob, Passed
from tightfit.model.model import Model
from tightfit.parsers import ALL_LAYERS, csv_row, flag_in
from tightfit.plan.layout import FFN_PATTERN, MOE_PATTERN
from tightfit.plan.plan import Plan
from tightfit.settings import KNOBS, Settings, spell

MATCHES_NOTHING = ("^$", "CPU")
_PATTERNS = {"cpu_moe_layers": MOE_PATTERN, "cpu_ffn_layers": FFN_PATTERN}


class Flag(NamedTuple):
    name: str
    value: str | None = None


class Dialect:
    """The flags in a build's --help; without any, those of a current build."""

    def __init__(self, flags: Collection[str] | None = None) -> None:
        self._flags = flags

    def has(self, flag: str) -> bool:
        return self._flags is None or flag in self._flags

    def first_of(self, flags: Sequence[str]) -> str | None:
        long_first = sorted(flags, key=lambda flag: not flag.startswith("--"))
        return next(filter(self.has, long_first), None)

    def require(self, *flags: str) -> str:
        if found := self.first_of(flags):
            return found
        raise BadInput(f"This llama-server has no {flags[-1]}. Use a newer one, or leave that out.")


def server_flags(
    model: Model, plan: Plan, dialect: Dialect, rpc: Sequence[str] = (), fit: bool = False
) -> list[Flag]:
    settings, gpus = plan.for_the_engine()
    flags = [Flag("--model", str(model.path))]
    if model.projector and settings.vision:
        flags.append(Flag("--mmproj", str(model.projector.path)))
        if not gpus:
            flags.append(Flag("--no-mmproj-offload"))
    if rpc:  # before any flag that names its devices
        flags.append(Flag(dialect.require("--rpc"), ",".join(rpc)))
    flags.append(Flag("--device", ",".join(gpu.device for gpu in gpus) or "none"))
    flags.append(Flag("--ctx-size", str(settings.total_context)))

    lacking = [name for name in _PATTERNS if gpus and not dialect.first_of(KNOBS[name].flags)]
    if overrides := all_overrides(settings, lacking):
        flags.append(Flag("--override-tensor", spell("tensor_overrides", overrides)))
    for name, knob in KNOBS.items():
        if plan.family in knob.engines and name not in lacking and (gpus or not knob.gpu_only):
            flags += _knob(name, settings, dialect)

    if (main := main_gpu(plan)) is not None:
        flags += Flag("--split-mode", settings.split_mode), Flag("--main-gpu", str(main))
    if model.draft_files and settings.draft_tokens:
        flags.append(Flag(dialect.require("--model-draft"), str(model.draft_files[0].path)))
        flags.append(Flag(dialect.require("--gpu-layers-draft"), str(draft_gpu_layers(plan))))
        if device := draft_device_name(plan):
            flags.append(Flag(dialect.require("--device-draft"), device))
    flags += _adapter_flags(settings)
    if settings.pooling:
        flags.append(Flag("--embeddings"))
    if dialect.has("--load-mode"):
        flags.append(Flag("--load-mode", "mmap" if settings.mmap else "none"))
    elif not settings.mmap:
        flags.append(Flag("--no-mmap"))
    if dialect.has("--fit"):
        flags.append(Flag("--fit", "on" if fit else "off"))
    return flags + _paired(settings.engine_args)


def draft_gpu_layers(plan: Plan) -> int:
    """An MTP file is not divided."""
    asked = None if plan.settings.mtp_tokens else plan.settings.draft_gpu_layers
    return (asked or ALL_LAYERS) if plan.draft_gpu else 0


def draft_device_name(plan: Plan) -> str | None:
    """Return None where the draft can inherit the model's devices."""
    own = (plan.draft_gpu,) if plan.draft_gpu else ()
    if own == plan.for_the_engine()[1]:
        return None
    return own[0].device if own else "none"


def main_gpu(plan: Plan) -> int | None:
    """Return its place among the GPUs in use, if those cut up every tensor between them."""
    settings, used = plan.for_the_engine()
    if settings.split_mode not in ("row", "tensor") or len(used) < 2:
        return None
    main = plan.machine.gpus[min(settings.main_gpu, len(plan.machine.gpus) - 1)]
    return used.index(main) if main in used else 0


def flags_carry_scales(settings: Settings) -> bool:
    """llama-server splits --lora-scaled at every colon, even at that of a drive."""
    paths, scales = zip(*settings.adapters, strict=True) if settings.adapters else ((), ())
    return {*scales} <= {1} or ":" not in "".join(paths)


def _adapter_flags(settings: Settings) -> Iterator[Flag]:
    """Yield one flag for all, since a preset keeps only the last of each name."""
    if flags_carry_scales(settings) and any(scale != 1 for _, scale in settings.adapters):
        yield Flag("--lora-scaled", csv_row(f"{path}:{x}" for path, x in settings.adapters))
    elif settings.adapters:
        yield Flag("--lora", csv_row(path for path, _ in settings.adapters))


def _knob(name: str, settings: Settings, dialect: Dialect) -> Iterator[Flag]:
    knob, value = KNOBS[name], getattr(settings, name)
    if knob.passed is Passed.IF_KNOWN:
        if flag := dialect.first_of(knob.flags):
            yield Flag(flag, spell(name, value))
    elif knob.passed is Passed.ALWAYS or (
        knob.passed is Passed.IF_CHANGED and settings.changed([name])
    ):
        yield from _given(knob, value, dialect)


def _given(knob: Knob, value: object, dialect: Dialect) -> list[Flag]:
    if knob.parse:
        return [Flag(dialect.require(*knob.spellings), text) for text in knob.texts(value)]
    return [Flag(dialect.require(*(knob.flags if value else knob.off_flags)))]


def request_default_flags(settings: Settings, dialect: Dialect) -> list[Flag]:
    """Return the flags for what the gateway would add to each request, for an engine without it."""
    values = settings.changed(n for n, knob in KNOBS.items() if knob.passed is Passed.BY_REQUEST)
    return [flag for name, value in values.items() for flag in _given(KNOBS[name], value, dialect)]


def _paired(words: Sequence[str]) -> list[Flag]:
    """Give each flag its value, as a preset file needs them. The words stay as they are."""
    flags: list[Flag] = []
    for word in words:
        if flags and flags[-1].value is None and not flag_in(word):
            flags[-1] = flags[-1]._replace(value=word)
        else:
            flags.append(Flag(word))
    return flags


def all_overrides(
    settings: Settings, counts: Collection[str] = _PATTERNS
) -> tuple[tuple[str, str], ...]:
    """The user's, which win, and then --n-cpu-moe and --n-cpu-ffn for engines that lack them."""
    overrides = settings.tensor_overrides + tuple(
        (rf"blk\.({'|'.join(map(str, range(min(count, 1024))))}){_PATTERNS[name]}", "CPU")
        for name in counts
        if (count := getattr(settings, name))
    )
    # Pipelining has no flag, but any override turns it off.
    return overrides or (() if settings.pipeline else (MATCHES_NOTHING,))


def flatten(flags: Sequence[Flag]) -> list[str]:
    return [word for flag in flags for word in flag if word is not None]
