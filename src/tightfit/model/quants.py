"""ggml's tensor types, as the gguf package lists them."""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import NamedTuple


class Quant(NamedTuple):
    number: int
    values: int  # in a block
    size: int  # of a block


def _quants() -> dict[str, Quant]:
    """Importing gguf would bring numpy along, which takes longer than a plan does."""
    package = find_spec("gguf")
    assert package and package.submodule_search_locations
    constants = PathFinder.find_spec("constants", list(package.submodule_search_locations))
    assert constants and constants.loader
    constants.loader.exec_module(module := module_from_spec(constants))
    sizes = module.GGML_QUANT_SIZES.items()
    return {kind.name.lower(): Quant(int(kind), *block) for kind, block in sizes}


QUANTS = _quants()
