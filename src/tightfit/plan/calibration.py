"""What earlier loads of a model on an engine really allocated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from msgspec import Meta

from tightfit.knob import Affects
from tightfit.plan.plan import Tier
from tightfit.settings import Settings, affecting
from tightfit.units import MiB

MEASURED_PARTS = ("kv", "state", "compute")
_LOG_PRECISION = 0.02 * MiB
_LOADS_KEPT = 32
_SHAPING = affecting(Affects.BUFFERS)

_Part = Annotated[str, Meta(pattern=f"^({'|'.join(MEASURED_PARTS)})$")]
ByDevice = Mapping[str, Mapping[_Part, Annotated[float, Meta(ge=0, lt=2**50)]]]


def load_key(settings: Settings) -> str:
    """Loads with the same key allocate the same buffers."""
    return " ".join(f"{name}={value}" for name, value in sorted(settings.changed(_SHAPING).items()))


@dataclass(frozen=True)
class Calibration:
    loads: Mapping[str, ByDevice] = field(default_factory=dict)  # bytes, by load_key
    # How far the estimates were too low: a ratio for kv and state, and bytes for compute.
    excess: ByDevice = field(default_factory=dict)

    def correct(self, tier: Tier, device: str, key: str) -> Tier:
        """A measurement replaces the estimate. For other settings it can only raise it."""
        if key in self.loads:
            # An earlier release stored 0 for what the log lacked.
            known = {part: size for part, size in self.loads[key].get(device, {}).items() if size}
        else:
            known = {
                part: tier.compute + excess if part == "compute" else getattr(tier, part) * excess
                for part, excess in self.excess.get(device, {}).items()
                if getattr(tier, part)
            }
        return replace(tier, **{part: int(size) for part, size in known.items()}) if known else tier

    def with_load(
        self, settings: Settings, estimated: Mapping[str, Tier], measured: ByDevice
    ) -> "Calibration":
        load: dict[str, dict[str, float]] = {}
        excess = {device: dict(parts) for device, parts in self.excess.items()}
        for device, tier in estimated.items():
            for part in MEASURED_PARTS:
                size, estimate = measured.get(device, {}).get(part, 0), getattr(tier, part)
                if not size:  # the log lacked it, so the estimate stands
                    continue
                size = estimate if abs(size - estimate) < _LOG_PRECISION else size
                load.setdefault(device, {})[part] = size
                if size > estimate > 0:
                    over = size - estimate if part == "compute" else size / estimate
                    known = excess.setdefault(device, {})
                    known[part] = max(known.get(part, 0), over)
        key = load_key(settings)
        others = [pair for pair in self.loads.items() if pair[0] != key]
        return Calibration(dict([*others, (key, load)][-_LOADS_KEPT:]), excess)
