"""Every engine on this machine, asked what it can do."""

from dataclasses import dataclass

from tightfit.engine.catalogue import all_drivers, choose_engine, named_driver
from tightfit.engine.driver import Description, Driver
from tightfit.errors import TightfitError
from tightfit.families import family_of
from tightfit.machine.devices import usable_gpus
from tightfit.machine.machine import Gpu
from tightfit.machine.nvml import nvidia_cards
from tightfit.runtime.upgrade import advice_once_installed

_INSTALL = "Try `tightfit engine install`."


@dataclass(frozen=True)
class EngineEntry:
    driver: Driver
    description: Description | None
    problem: str | None = None


@dataclass(frozen=True)
class Inventory:
    entries: list[EngineEntry]
    default: str | None
    idle_cards: tuple[Gpu, ...]  # which none of them can use
    advice: str = _INSTALL  # on those cards


def take_inventory(name: str | None = None) -> Inventory:
    if name:
        driver = named_driver(name)
        entries, default = [EngineEntry(driver, driver.describe())], None
    else:
        entries = [_entry(driver) for driver in all_drivers()]
        any_works = any(each.description for each in entries)  # each broken one has its entry
        default = choose_engine(None).driver.name if any_works else None
    # An engine that cannot use the CPU does not start without a card, and so leaves none idle.
    may_idle = [each.description for each in entries if family_of(each.driver).uses_cpu]
    has_gpu = not may_idle or any(each and usable_gpus(each.devices) for each in may_idle)
    if has_gpu or not (idle := nvidia_cards()):
        return Inventory(entries, default, ())
    if not (advice := advice_once_installed()):
        return Inventory(entries, default, idle)
    is_broken = any(each.problem for each in entries)
    return Inventory(entries, default, idle, "Repair the broken one." if is_broken else advice)


def _entry(driver: Driver) -> EngineEntry:
    try:
        return EngineEntry(driver, driver.describe())
    except TightfitError as error:
        return EngineEntry(driver, None, str(error))
