"""The engines on this machine, and the choice among them."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tightfit.engine.driver import Description, Driver
from tightfit.engine.embedded import EmbeddedDriver
from tightfit.engine.install import installed
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.errors import BadInput, TightfitError
from tightfit.machine.devices import usable_gpus


def all_drivers() -> Iterator[Driver]:
    """In the order of preference."""
    for each in installed():
        kind = EmbeddedDriver if each.kind == "wheel" else LlamaServerDriver
        yield kind(each.name, each.path, each.environment)
    yield EmbeddedDriver()
    if on_path := shutil.which("llama-server"):
        yield LlamaServerDriver("llama-server", Path(on_path).absolute())


def named_driver(name: str) -> Driver:
    """One that `tightfit engine` lists, or the path of a llama-server or of its folder."""
    if name == "embedded":
        return EmbeddedDriver()
    if known := next((driver for driver in all_drivers() if driver.name == name), None):
        return known
    path = Path(name).expanduser().absolute()
    places = [path / "llama-server", path / "bin" / "llama-server"] if path.is_dir() else [path]
    for place in places:
        if found := shutil.which(str(place)) or shutil.which(f"{place}.exe"):
            return LlamaServerDriver(found, Path(found))
    problem = "is not executable" if path.is_file() else "is no llama-server that exists"
    raise BadInput(
        f"--engine {name} {problem}. Give the path of one, or a name from `tightfit engine`."
    )


def choose_driver(name: str | None, rpc: Sequence[str] = ()) -> tuple[Driver, Description]:
    """Unless one is named: the first that has a GPU, else the first that takes the pager."""
    working = []
    for driver in [named_driver(name)] if name else all_drivers():
        tolerated = () if name or rpc or driver.name == "embedded" else (TightfitError,)
        with suppress(*tolerated):  # `tightfit engine` says what is wrong with it
            description = driver.describe(rpc)
            if rpc and not description.capabilities.rpc:
                continue
            if usable_gpus(description.devices):
                return driver, description
            working.append((driver, description))
    if not working:
        raise BadInput(
            "--rpc needs a llama-server that was built with -DGGML_RPC=ON. Give it to --engine."
        )
    # Without a GPU, the embedded engine is the one that has been tested most.
    return min(
        working, key=lambda pair: (bool(pair[1].capabilities.no_pager), pair[0].name != "embedded")
    )
