"""What keeps ninfer-serve from starting."""

from collections.abc import Iterator

from tightfit.doctor.finding import Finding
from tightfit.doctor.rules.case import Case
from tightfit.doctor.rules.speed import model_on_windows_drive
from tightfit.doctor.rules.starting import broken_continuation, open_to_network
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.ninfer.budget import reservation_for
from tightfit.ninfer.defaults import requested_settings
from tightfit.ninfer.failures import SAVINGS
from tightfit.ninfer.model import NinferModel
from tightfit.ninfer.platform import best_card, card_obstacle
from tightfit.units import MiB, format_size

# An RTX 5080's owner had about this much less than a desktop's usual share leaves.
_DRIFT = 600 * MiB


def card(case: Case) -> Iterator[Finding]:
    return unsupported_card(case.machine)


def unsupported_card(machine: Machine) -> Iterator[Finding]:
    if obstacle := card_obstacle(best_card(machine.gpus)):
        message, _, fix = obstacle.partition("\n")
        # Where no card is reported, as in some containers, one may be there all the same.
        yield Finding("unsupported-gpu", "error" if machine.gpus else "warning", message, fix)


def refused_value(case: Case) -> Iterator[Finding]:
    if isinstance(case.model, NinferModel):
        for name, value in case.launch.pins.items():
            try:
                requested_settings(case.model, Goal({name: value}))
            except BadInput as error:
                fix = f"Correct {case.written(name)}."
                yield Finding("bad-value", "error", str(error), fix, harmful=(name,))


def unlimited_vision(case: Case) -> Iterator[Finding]:
    words, terms = case.launch.invocation.words, reservation_for(case.settings)
    limits = words[words.index("--vision-max-tokens") :] if "--vision-max-tokens" in words else ()
    if case.settings.vision and limits[1:2] in ((), ("0",)):
        yield Finding(
            "unlimited-vision",
            "warning",
            f"Without a limit, --vision sets aside room for {case.settings.vision_tokens:,} tokens "
            f"of pictures: an estimated {format_size(terms.workspace + terms.vision_output)}.",
            "Add --vision-max-tokens 2048.",
            harmful=("vision_tokens",),
        )


def reservation(case: Case) -> Iterator[Finding]:
    if not (budget := case.outcome.budget) or (free := budget.gpus[0].free) >= _DRIFT:
        return
    needed = budget.reservation or 0
    sizes = (
        f"NInfer reserves {needed:,} bytes after the weights, and an estimated "
        f"{max(needed + free, 0):,} are available"
    )
    if "auto" in case.launch.invocation.words:
        sizes += " beside the 1 GiB that --kv-capacity auto keeps spare"
    fix = f"{SAVINGS} tightfit gives up the least that makes it fit."
    if free < 0:
        message = f"{sizes}: {format_size(-free)} too few, so it refuses to start."
        yield Finding("vram-overflow", "error", message, fix)
    else:
        message = f"{sizes}. It refuses to start if the desktop takes {format_size(free)} more."
        yield Finding("vram-tight", "info", message, fix)


RULES = (
    *(broken_continuation, open_to_network, model_on_windows_drive),
    *(card, refused_value, unlimited_vision, reservation),
)
