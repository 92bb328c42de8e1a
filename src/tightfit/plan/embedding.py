"""The defaults for a model that embeds or reranks."""

from dataclasses import replace

from tightfit.model.shape import Shape
from tightfit.plan.caches import CELL_STEP
from tightfit.settings import Goal
from tightfit.units import GiB

_USUAL_CONTEXT, _LEAST_CONTEXT = 2048, 512
# The engine keeps logits for each token of a batch, although nothing reads them.
_MOST_FOR_LOGITS = GiB
_PARTIAL_BATCH = 256


def embedding_goal(shape: Shape, goal: Goal) -> Goal:
    """Pin what such a model needs. A chat model's goal is returned as it is."""
    if not (pooling := goal.pinned.get("pooling", shape.pooling)):
        return goal
    # Only a decoder that is read at its last token can take an input in several batches.
    in_parts = pooling == "last" and any(layer.caches for layer in shape.layers)
    affordable = _MOST_FOR_LOGITS // (4 * shape.vocabulary or 1) // CELL_STEP * CELL_STEP
    usual = min(_USUAL_CONTEXT, _USUAL_CONTEXT if in_parts else max(affordable, _LEAST_CONTEXT))
    asked = goal.pinned.get("context", usual if goal.total_context is None else goal.total_context)
    context = min(asked or shape.trained_context, shape.trained_context)
    batch = min(goal.pinned.get("ubatch", _PARTIAL_BATCH) if in_parts else context, context)
    # Vectors are stored for years, so they keep the engine's own arithmetic.
    exact = {"kernels": False, "spec_type": "none", "kv_k": "f16", "vision": False}
    fixed = {"pooling": pooling, "context": context, "batch": batch, "ubatch": batch}
    pinned = {**exact, "prompt_cache": 0, "checkpoints": 0, **goal.pinned, **fixed}
    return replace(goal, pinned=pinned, total_context=None)
