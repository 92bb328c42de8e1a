"""Point the owner of a GGUF file to NInfer, if it runs the same model on the same card."""

import re
from contextlib import suppress

from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.machine.machine import Machine
from tightfit.model.drafts import main_blocks
from tightfit.model.keys import Keys
from tightfit.model.model import Model
from tightfit.ninfer.model import REPOSITORY, WEIGHTS_ID, NinferModel, Weights
from tightfit.ninfer.planner import make_plan

# The sizes in the published file, as its publisher lists them. That of vision is an estimate.
_PUBLISHED = NinferModel(
    "published",
    (),
    weights_id=WEIGHTS_ID,
    weights=Weights(12_455_583_744, 834_355_200, 278_744_064, 300_000_000),
)
_DIMENSIONS = "qwen35", 64, 5120, 17_408
_VERSION = re.compile(r"qwen[\W_]?(\d[._]\d)(?!\d*b)", re.I)
_NAME_KEYS = ("general.name", "general.basename", "general.base_model.0.name")


def offer(model: Model, machine: Machine, goal: Goal) -> str | None:
    """Return the advice, if NInfer's own planner finds room for the goal's context."""
    if not _may_be_its_model(model):
        return None
    with suppress(BadInput):  # a context or a number of slots that NInfer cannot have
        if (plan := make_plan(_PUBLISHED, machine, goal)).fits:
            system = ", under WSL2" if machine.os == "windows" else ""
            return (
                "This file has the shape of Qwen3.8-27B. The NInfer engine runs that model wholly "
                f"on the {plan.machine.gpus[0].name}, with {plan.settings.context:,} tokens of "
                "context; an RTX 5080's owner measured 104 tokens/s with it. It takes a file of "
                f"its own, and you build it from source{system}. See docs/ninfer.md, and "
                f"`tightfit plan {REPOSITORY}`."
            )
    return None


def _may_be_its_model(model: Model) -> bool:
    """Qwen3.5-27B and Qwen3.6-27B have the same shape, so only a name can rule them out."""
    sizes = map(Keys(model.shards[0]).number, ("embedding_length", "feed_forward_length"))
    names = " ".join([model.name, *(str(model.metadata.get(key, "")) for key in _NAME_KEYS)])
    versions = {version.replace("_", ".") for version in _VERSION.findall(names)}
    is_shaped_so = (model.architecture, main_blocks(model), *sizes) == _DIMENSIONS
    return is_shaped_so and (not versions or "3.8" in versions)
