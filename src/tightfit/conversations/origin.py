"""What a saved state is tied to. The engine itself would accept other weights or another rope."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from tightfit.files.disk import sampled_digest
from tightfit.knob import Affects
from tightfit.model.model import Model
from tightfit.settings import Settings, affecting

# What the digest of the first release holds, in its order. Other knobs count only where they are
# set, so that a new one leaves the saved states as they are.
_FORMAT_1 = (
    *("slots", "kv_unified", "flash_attention"),
    *("rope_scaling", "rope_freq_base", "frequency_scale", "yarn_orig_ctx"),
    *("yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"),
)
_WRITTEN = ("--log-file", "-lcd", "--lookup-cache-dynamic")  # files that change at every start
_IN_FREQUENCY_SCALE = ("rope_scale", "rope_freq_scale")


@dataclass(frozen=True)
class Origin:
    setup: str  # a digest of the engine, and of the settings not named below
    kv_k: str
    kv_v: str
    rotated: bool  # whether the engine may rotate a quantised cache
    projector: str | None

    def suits(self, other: "Origin", has_media: bool) -> bool:
        """Drafts and vision come and go with the free memory, and a text's state needs neither."""
        return self == (other if has_media else replace(other, projector=self.projector))


def model_fingerprint(model: Model, sample: Callable[[Path], str] = sampled_digest) -> str:
    return _digest([_fingerprint(shard.path, sample) for shard in model.shards])


def origin_of(
    model: Model, version: str, program: Path | None, settings: Settings, rotated: bool
) -> Origin:
    """`version` and `program` are the engine's."""
    projector = model.projector
    if model.adapters:  # which count by their contents, wherever they lie
        pairs = zip(model.adapters, settings.adapters, strict=True)
        settings = replace(settings, adapters=tuple((x.digest, scale) for x, (_, scale) in pairs))
    later = {*affecting(Affects.KV_STATE)} - {*_FORMAT_1, *_IN_FREQUENCY_SCALE}
    setup = (
        version,
        program and program.stat().st_mtime_ns,  # a build from a source archive has no version
        [getattr(settings, name) for name in _FORMAT_1],
        *sorted(settings.changed(later).items()),
        *map(_fingerprint, _files_among(settings.engine_args)),
    )
    projector_digest = (
        _digest(_fingerprint(projector.path)) if projector and settings.vision else None
    )
    return Origin(_digest(setup), settings.kv_k, settings.kv_v, rotated, projector_digest)


def _files_among(words: Sequence[str]) -> list[Path]:
    """Find the files that an engine's own flags name, also as `one,other:SCALE`."""
    inputs = (word for flag, word in pairwise(("", *words)) if flag not in _WRITTEN)
    items = (item for word in inputs for item in dict.fromkeys((word, *word.split(","))))
    names = (name for item in items for name in (item, item.rpartition(":")[0]))
    return [Path(name) for name in names if os.path.isfile(name)]  # noqa: PTH113 (it never raises)


def _fingerprint(
    path: Path, sample: Callable[[Path], str] = sampled_digest
) -> tuple[int, int, str]:
    """The samples tell apart files whose times were fixed."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, sample(path)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
