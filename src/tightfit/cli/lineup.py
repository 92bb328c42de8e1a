"""The models that `serve` offers: from its arguments, a file or the store, each with its flags."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from tightfit.cli.options import Request
from tightfit.cli.starting import can_ask, listener_for, offer_better_engine
from tightfit.conversations.store import Store
from tightfit.errors import BadInput, DoesNotFit, TightfitError
from tightfit.goal import Goal
from tightfit.knob import Group
from tightfit.model.model import Model, role_of
from tightfit.model.store import stored_models
from tightfit.runtime.loader import Loader
from tightfit.runtime.sharing import SharedMemory
from tightfit.server.runner import OfferedModel
from tightfit.settings import members

Values = Mapping[str, Any]  # of `serve`'s options, by their names
Say = Callable[[str], None]
# Beside chat models, the other common flags are not meant for an embedding model.
_FOR_EVERY_MODEL = (*members(Group.THREADS), "engine", "ram", "verbose")
_FOR_ONE_MODEL = {"alias": "--alias", "mmproj": "--mmproj"}


@dataclass(frozen=True)
class ModelEntry:
    values: Values  # its own, with `model`
    aliases: tuple[str, ...] = ()
    optional: bool = False  # nobody named it, so one that cannot run is passed over
    model: Model | None = None  # if it is open already


@dataclass(frozen=True)
class Flags:
    """What was typed wins over a model's own values, and those over a file's common ones."""

    defaults: Values
    typed: Values
    common: Values = field(default_factory=dict)

    @property
    def for_server(self) -> dict[str, Any]:
        return {**self.defaults, **self.common, **self.typed}

    def for_model(self, own: Values, is_helper: bool = False) -> dict[str, Any]:
        """A helper embeds or reranks beside a chat model, to which it leaves the GPU."""
        shared = {**self.common, **self.typed}
        if is_helper:
            kept = {name: shared[name] for name in _FOR_EVERY_MODEL if name in shared}
            on_gpu = own.get("gpu_layers") or own.get("vram")
            values = {**self.defaults, **kept, "vram": shared.get("vram") if on_gpu else 0, **own}
        else:
            values = {**self.defaults, **self.common, **own, **self.typed}
            # They are many flags under one name, and in the engine the later of two wins.
            sources = (self.common, own, self.typed)
            values["engine_args"] = sum((each.get("engine_args", ()) for each in sources), ())
        for name in ("ram", "vram"):  # a model's own ceiling lies within the server's
            if None not in (ceilings := (own.get(name), shared.get(name))):
                values[name] = min(ceilings)  # type: ignore[type-var]
        return values


def stored_entries(say: Say) -> list[ModelEntry]:
    """A model is called after its file, or after its repository where two files share a name."""
    found = list(stored_models(say))
    names = [model.name.lower() for model, _ in found]
    return [
        ModelEntry(
            {"model": str(model.path)}
            | ({"alias": specs[0]} if names.count(model.name.lower()) > 1 else {}),
            specs,
            optional=True,
            model=model,
        )
        for model, specs in found
    ]


def line_up(
    entries: Sequence[ModelEntry], flags: Flags, store: Store | None, say: Say, notice: Say
) -> tuple[list[OfferedModel], SharedMemory]:
    """Open the models, fetching them if need be, and see that each can run.

    `say` prints now, and `notice` is for what a model has to tell while it is served.
    """
    opened = []
    for entry in entries:
        with _blaming(entry.values["model"], entry.optional, len(entries), say):
            values = flags.for_model(entry.values)
            opened.append((entry, entry.model or Request.of(values).open_model(), values))
    chats = [
        e for e, model, values in opened if role_of(values["pooling"] or model.pooling) == "chat"
    ]
    for name, flag in _FOR_ONE_MODEL.items():
        if flags.for_server[name] and len(chats or opened) > 1:
            raise BadInput(f"{flag} is for one model. Give each of several its own in --config.")

    offered = []
    for entry, model, values in opened:
        if chats and entry not in chats:
            values = flags.for_model(entry.values, is_helper=True)
            model = replace(model, projector=None)
        request, (name, *others) = Request.of(values), _names(values["alias"]) or [model.name]
        listener = listener_for(name, values["verbose"], notice)
        loader = Loader(model, request.goal, request.setup, listener, request.uses_profile, name)
        loader.store = store if loader.role == "chat" else None
        aliases = (*others, *(each for text in entry.aliases for each in _names(text)))
        offered.append(OfferedModel(loader, aliases, values["idle_unload"], entry.optional))
    _check_names(offered)
    if can_ask() and (first := min(offered, key=lambda each: each.loader.stays, default=None)):
        offer_better_engine(first.loader.survey(), first.loader.goal)
    return _measured(offered, Goal(ram=flags.for_server["ram"], vram=flags.for_server["vram"]), say)


def _names(text: str | None) -> list[str]:
    """Split a list of aliases. The whole text comes last, since it may be meant as one name."""
    parts = (each.strip() for each in (*text.split(","), text)) if text else ()
    return [*dict.fromkeys(filter(None, parts))]


def _measured(
    offered: list[OfferedModel], limits: Goal, say: Say
) -> tuple[list[OfferedModel], SharedMemory]:
    memory, count = SharedMemory(limits), len(offered)
    for each in sorted(offered, key=lambda each: not each.loader.stays):
        with _blaming(each.loader.name, each.optional, count, say):
            memory.add(each.loader, shares=count > 1)
    if not (usable := [each for each in offered if each.loader in memory.loaders]):
        raise DoesNotFit("None of the models can run here.")
    for each in usable if count > 1 else ():
        memory.allot(each.loader)  # so that its context can be told before it is loaded
    return usable, memory


def _check_names(offered: Sequence[OfferedModel]) -> None:
    names = Counter(each.loader.name.lower() for each in offered)
    if twice := [name for name, count in names.items() if count > 1]:
        raise BadInput(f"Two models are called {twice[0]!r}. Give each its own name in --config.")


@contextmanager
def _blaming(name: str, optional: bool, among: int, say: Say) -> Iterator[None]:
    """Name the model that an error is about, if there are several."""
    try:
        yield
    except TightfitError as error:
        if optional and among > 1:
            say(f"{name} is not served. {error}")
            return
        if among > 1 and name not in str(error):
            error.args = (f"{name}: {error}",)
        raise
