"""The models that other tools have downloaded. Their folders are only ever read."""

import os
from collections.abc import Iterator, Sequence

from tightfit.model.choose import first_offer
from tightfit.model.local import Say, only_one
from tightfit.model.other_tools import hub_copies, ollama
from tightfit.model.other_tools.foreign import ForeignModel
from tightfit.model.spec import HubSpec

OWN_MODELS_ONLY = "TIGHTFIT_OWN_MODELS_ONLY"


def foreign_models(say: Say) -> Iterator[ForeignModel]:
    """Yield them, with the tool first whose copy is preferred."""
    if os.environ.get(OWN_MODELS_ONLY, "") in ("", "0"):
        yield from hub_copies.of_hugging_face(say)
        yield from hub_copies.of_llama_cpp(say)
        yield from hub_copies.of_lm_studio(say)
        yield from ollama.models(say)


def copies_of(spec: HubSpec, say: Say) -> list[ForeignModel]:
    return copies_among(list(foreign_models(say)), spec)


def copies_among(models: Sequence[ForeignModel], spec: HubSpec) -> list[ForeignModel]:
    """Return the models that `spec` means. Without a QUANT, the usual order chooses among them."""
    ours = [each for each in models if each.repo.lower() == spec.repo.lower()]
    offer = first_offer({each.hub_name for each in ours})
    chosen = {file for each in offer.matching(spec.quant) for file in each.files}
    # Ollama's user/model:tag looks like a repository too.
    wanted = str(spec).lower()
    exact = [each for each in models if wanted in each.spellings]
    others = [each for each in ours if each.hub_name in chosen and each not in exact]
    if others and not exact:
        only_one(str(spec), others)  # a repository may hold two models of one quantisation
    return [*exact, *others]
