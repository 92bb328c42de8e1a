"""Pick a model, its vision projector and its MTP file out of a list of file names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tightfit.errors import BadInput
from tightfit.families import model_endings
from tightfit.model.model import SHARD_NAME

_QUANT = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.I,
)
_DRAFT = r"(?:mtp|drafts?|eagle\d?|dflash\d?|dspark)(?![a-z0-9])"
NAMED_AS_DRAFT = 2
_MTP = re.compile(r"(?:^|/)mtp[^a-z0-9]", re.I)
# About four bits is the usual trade; then finer ones, then coarser, then the unquantised.
_DEFAULTS = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K", "Q4_K_S", "MXFP4", "MXFP4_MOE", "IQ4_XS", "IQ4_NL", "Q4_0"),
    *("Q4_1", "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0", "Q3_K_M", "BF16", "F16", "FP16", "F32"),
)
_PROJECTOR_DEFAULTS = ("F16", "FP16", "BF16", "Q8_0", "F32")


@dataclass(frozen=True)
class Candidate:
    """One GGUF file, or the shards of one. Names are relative, with forward slashes."""

    name: str  # the path without the shard's number and `.gguf`
    files: tuple[str, ...]

    @property
    def stem(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def quant(self) -> str:
        found = _QUANT.findall(self.name)
        return found[-1].upper() if found else ""

    @property
    def draft_likeness(self) -> int:
        """`mtp-x.gguf` is a draft; `x-MTP-Q4_0.gguf` is one only beside a plainer name."""
        if re.search(rf"(?:^|/){_DRAFT}", self.name, re.I):
            return NAMED_AS_DRAFT
        return 1 if re.search(rf"[^a-z0-9]{_DRAFT}", self.stem, re.I) else 0

    @property
    def missing(self) -> list[str]:
        split = SHARD_NAME.fullmatch(self.files[0])
        count = int(split["count"]) if split else 0
        shards = (f"{self.name}-{n + 1:05}-of-{count:05}.gguf" for n in range(count))
        present = {file.lower() for file in self.files}
        return [shard for shard in shards if shard.lower() not in present]


class FileSet:
    """A folder's or a repository's files of one format, sorted into models and side files."""

    def __init__(self, names: Iterable[str], ending: str = ".gguf") -> None:
        found = _candidates(names, ending)
        self._projectors = [each for each in found if "mmproj" in each.name.lower()]
        self._weights = [
            each
            for each in found
            if each not in self._projectors and (each.quant or "imatrix" not in each.stem.lower())
        ]
        least = min((each.draft_likeness for each in self._weights), default=0)
        self.models = [each for each in self._weights if each.draft_likeness == least]

    def choose(self, quant: str, repo: str) -> Candidate:
        matches = self.matching(quant)
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"{repo} has {len(matches)} models that match {quant or matches[0].quant}"
        else:
            problem = f"{repo} has no {quant or 'usual quantisation to default to'}"
        choices = [self.selector(each) for each in matches or self.models]
        raise BadInput(
            f"{problem}. On offer: {', '.join(choices)}. Name one, as in {repo}:{choices[0]}."
        )

    def selector(self, model: Candidate) -> str:
        """The shortest QUANT that picks this model and no other."""
        return model.quant if model.quant and self.matching(model.quant) == [model] else model.name

    def projector(self, model: Candidate, *, related: bool) -> Candidate | None:
        """`related` says that the files were published together, whatever they are called."""
        fitting = [each for each in self._projectors if _words(each) <= _words(model)]
        if not fitting and related and all(_words(each) == _words(model) for each in self.models):
            fitting = self._projectors

        def rank(projector: Candidate) -> tuple[int, int]:
            order = (*_PROJECTOR_DEFAULTS, projector.quant)
            return -len(_words(projector) & _words(model)), order.index(projector.quant)

        return min(fitting, key=rank, default=None)

    def drafts(self, model_name: str, *, related: bool) -> list[str]:
        """List the files whose names make them that model's MTP blocks, the likeliest first."""
        model = Candidate(model_name, ())
        found = [
            each
            for each in self._weights
            if _MTP.search(each.name) and each.name != model.name and len(each.files) == 1
            if related or _words(each) - {"mtp"} <= _words(model)
        ]

        def rank(draft: Candidate) -> tuple[int, int, int]:
            order = (model.quant, *_DEFAULTS, draft.quant)
            foreign = _words(draft) - _words(model) - {"mtp"}
            return len(foreign), -len(_words(draft) & _words(model)), order.index(draft.quant)

        return [each.files[0] for each in sorted(found, key=rank)]

    def matching(self, quant: str) -> list[Candidate]:
        """The models that a QUANT, a file's name or (for the default) nothing stands for."""
        if not quant:
            only = self.models if len(self.models) == 1 else []
            return next(filter(None, map(self.matching, _DEFAULTS)), only)
        wanted = quant.upper()
        name = _without_ending(quant).upper()
        return (
            [each for each in self.models if each.quant == wanted]
            or [each for each in self.models if each.quant == f"UD-{wanted}"]
            or [each for each in self._weights if each.name.upper() == name]
            or [each for each in self._weights if each.stem.upper() == name]
        )


def first_offer(names: Collection[str]) -> FileSet:
    """Return the files of the first family that has a model among them. It may be empty."""
    offers = [FileSet(names, ending) for ending in model_endings()]
    return next((each for each in offers if each.models), offers[0])


def _candidates(names: Iterable[str], ending: str) -> list[Candidate]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(names):
        if name.lower().endswith(ending) and "/." not in f"/{name}":
            split = SHARD_NAME.fullmatch(name)
            groups[_without_ending(name), split["count"] if split else ""].append(name)
    found = [Candidate(name, tuple(files)) for (name, _), files in groups.items()]
    # Some publishers offer the same weights both whole and split: keep one complete form.
    found.sort(key=lambda each: (each.name, not each.missing, -len(each.files)))
    return list({each.name: each for each in found}.values())


def _without_ending(name: str) -> str:
    split = SHARD_NAME.fullmatch(name)
    ending = next(filter(name.lower().endswith, model_endings()), "")
    return split["stem"] if split else name[: len(name) - len(ending)]


def _words(candidate: Candidate) -> set[str]:
    """The words of a file's name that say which model it belongs to."""
    words = re.findall(r"[^\W_]+", _QUANT.sub("", candidate.stem).lower())
    return set(words) - {"mmproj", "model", "ggml", "vision"}
