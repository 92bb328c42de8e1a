"""What a given engine loads of a model. A Shape starts out as a current engine sees it."""

from dataclasses import replace

from tightfit.model.shape import Shape
from tightfit.plan.plan import Capabilities


def as_loaded_by(shape: Shape, engine: Capabilities) -> Shape:
    if not engine.tables_on_demand:
        shape = replace(shape, inputs=shape.inputs + shape.tables, tables=())
    if shape.draft_model:
        shape = replace(shape, draft_model=as_loaded_by(shape.draft_model, engine))
    return replace(shape, drafts_always_loaded=not engine.skips_unused_mtp)
