"""The engines on this machine, and the choice among them."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tightfit.engine.driver import Description, Driver
from tightfit.engine.embedded import INSTALL_ANOTHER, LACKS, NOTHING_TO_ATTACH_TO, EmbeddedDriver
from tightfit.engine.install import installed
from tightfit.engine.llama_server import LlamaServerDriver
from tightfit.errors import BadInput, TightfitError
from tightfit.families import Family, all_families, family_of, family_of_file, family_of_program
from tightfit.home import expand_user
from tightfit.machine.devices import usable_gpus


@dataclass(frozen=True)
class ChosenEngine:
    driver: Driver
    description: Description
    broken: tuple[str, ...]  # why each installed engine that was passed over does not start


def all_drivers() -> Iterator[Driver]:
    """In the order of preference."""
    for each in installed():
        kind = EmbeddedDriver if each.kind == "wheel" else LlamaServerDriver
        yield kind(each.name, each.path, each.environment)
    yield EmbeddedDriver()
    for family in all_families():
        if on_path := shutil.which(family.program):
            yield family.driver(family.program, Path(on_path).absolute())


def named_driver(name: str) -> Driver:
    """One that `tightfit engine` lists, or the path of a server or of its folder."""
    if name == "embedded":
        return EmbeddedDriver()
    if known := next((driver for driver in all_drivers() if driver.name == name), None):
        return known
    path = expand_user(name).absolute()
    inside = [path / place for family in all_families() for place in family.places]
    for place in inside if path.is_dir() else [path]:
        if found := shutil.which(str(place)) or shutil.which(f"{place}.exe"):
            return family_of_program(place.name).driver(found, Path(found))
    if not path.is_file():
        raise family_of_program(path.name).missing_engine(name)
    raise BadInput(
        f"--engine {name} is not executable. Give the path of one, or a name from "
        "`tightfit engine`."
    )


def _drivers_of(family: Family, name: str | None) -> list[Driver]:
    """Return the named one, else all of the family's. Another family's is refused."""
    offered = [named_driver(name)] if name else list(all_drivers())
    if drivers := [driver for driver in offered if driver.family == family.name]:
        return drivers
    other = family_of(*offered)
    raise BadInput(
        f"--engine {name} is {other.title}, which runs only {other.ending} files. "
        f"Name one, or leave out --engine to run this model on {family.title}."
    )


def choose_engine(
    name: str | None, rpc: Sequence[str] = (), needs: Collection[str] = ()
) -> ChosenEngine:
    """Choose a llama.cpp: the named one, else the first with a GPU, else one with the pager.

    A llama-server is preferred if the embedded engine lacks one of the knobs in `needs`.
    """
    drivers = _drivers_of(family_of_file(".gguf"), name)
    if LACKS.intersection(needs):
        drivers = [each for each in drivers if not isinstance(each, EmbeddedDriver)] or drivers
    working: list[tuple[Driver, Description]] = []
    broken: list[str] = []
    for driver in drivers:
        try:
            description = driver.describe(rpc)
        except TightfitError as error:
            if name or rpc or driver.name == "embedded":
                raise
            if driver.name != "llama-server":  # `tightfit engine` tells of the one on the PATH
                broken.append(f"The installed engine `{driver.name}` does not start. {error}")
            continue
        if rpc and not description.capabilities.rpc:
            continue
        if usable_gpus(description.devices):
            return ChosenEngine(driver, description, tuple(broken))
        working.append((driver, description))
    if not working and not rpc:  # every llama-server is broken, which the plan will say
        return choose_engine(name)
    if not working:
        raise BadInput(
            "--rpc needs a llama-server that was built with -DGGML_RPC=ON. Give it to --engine."
        )
    # Without a GPU: a release that the user installed, else the engine that has been tested most.
    liked = [*official_builds(), "embedded"]
    driver, description = min(
        working, key=lambda pair: (bool(pair[1].capabilities.no_pager), pair[0].name not in liked)
    )
    if broken and description.capabilities.no_pager == INSTALL_ANOTHER:  # the user has done that
        reason = NOTHING_TO_ATTACH_TO
        capabilities = replace(description.capabilities, no_pager=reason, no_kernels=reason)
        description = replace(description, capabilities=capabilities)
    return ChosenEngine(driver, description, tuple(broken))


def official_builds() -> list[str]:
    """Returns the names of the installed releases of llama.cpp, the latest install first."""
    return [each.name for each in installed() if each.kind == "server"]
