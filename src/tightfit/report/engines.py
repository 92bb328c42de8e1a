"""The list of engines."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tightfit.engine.driver import Description
from tightfit.families import family_of
from tightfit.machine.devices import is_integrated
from tightfit.runtime.inventory import Inventory
from tightfit.units import format_size


def engine_lines(inventory: Inventory) -> Iterator[str]:
    for entry in inventory.entries:
        driver = entry.driver
        yield driver.name + (" (default)" if driver.name == inventory.default else "")
        if driver.path and str(driver.path) != driver.name:
            yield f"  path     {driver.path}"
        if entry.description:
            yield from _described(entry.description)
        else:
            yield f"  broken   {entry.problem}"
    for card in inventory.idle_cards:
        yield f"No engine here can use the {card.name}. {inventory.advice}"


def _described(description: Description) -> Iterator[str]:
    can = description.capabilities
    yield f"  version  {description.version}"
    for gpu in description.devices:
        free = f"{format_size(gpu.vram - gpu.vram_used)} of {format_size(gpu.vram)} free"
        state = "integrated, not used" if is_integrated(gpu) else free
        yield f"  {gpu.device:<8} {gpu.name}, {state}"
    if not description.devices:
        yield f"  devices  {'CPU only' if family_of(can).uses_cpu else 'no NVIDIA card found'}"
    features = {"MTP": can.mtp, "GPU expert cache": can.gpu_expert_cache, "RPC": can.rpc}
    yield f"  has      {', '.join(name for name, has in features.items() if has) or 'no extras'}"
    for name, obstacle in (("pager", can.no_pager), ("kernels", can.no_kernels)):
        yield f"  {name:<8} " + (f"no: {obstacle}" if obstacle else "yes, checked at each start")


def engines_json(inventory: Inventory) -> dict[str, Any]:
    engines = [
        {
            "name": entry.driver.name,
            "path": str(entry.driver.path) if entry.driver.path else None,
            "default": entry.driver.name == inventory.default,
            "problem": entry.problem,
            **msgspec.to_builtins(entry.description or {}, order="deterministic"),
        }
        for entry in inventory.entries
    ]
    return {"engines": engines}
