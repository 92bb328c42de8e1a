"""The MODEL argument and the flags that the commands share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from tightfit.engine.catalogue import named_driver
from tightfit.errors import BadInput
from tightfit.goal import Goal
from tightfit.home import expand_user
from tightfit.model.companions import with_companions
from tightfit.model.locate import locate
from tightfit.model.model import Model, load_projector
from tightfit.parsers import ALL_LAYERS, one_of, whole
from tightfit.plan.turn import MIXES, USUAL_MIX
from tightfit.report.progress import terminal_progress
from tightfit.runtime.survey import Setup, parse_workers
from tightfit.settings import KNOBS
from tightfit.units import parse_size, parse_tokens

LOOPBACK = "127.0.0.1"


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """Gives one of our parsers click's reporting, which names the flag."""

    def __init__(self, parse: Callable[[str], Any], metavar: str) -> None:
        self.parse, self.name = parse, metavar

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except BadInput as error:
            self.fail(str(error), param, ctx)


def _option(name: str, flags: str, help: str, **details: Any) -> click.Option:
    return click.Option([name, *flags.split()], help=help, **details)


def shared_options() -> Iterator[click.Option]:
    yield _option(
        "ram",
        "--ram",
        "Ceiling for all of tightfit's processes, like 6G. Default: what is free, less a margin.",
        type=Parsed(parse_size, "SIZE"),
    )
    yield _option(
        "vram",
        "--vram",
        "The same for this machine's GPUs together; 0 uses none.",
        type=Parsed(lambda text: 0 if text == "0" else parse_size(text), "SIZE"),
    )
    yield _option(
        "engine",
        "--engine",
        "embedded, a name from `tightfit engine`, or the path of a llama-server or ninfer-serve.",
        metavar="ENGINE",
    )
    yield _option(
        "rpc",
        "--rpc",
        "llama.cpp RPC workers to use as devices, with commas between them.",
        type=Parsed(parse_workers, "HOST:PORT"),
        multiple=True,
    )
    yield _option("as_json", "--json", "Print the result as JSON.", is_flag=True)
    yield _option("host", "--host", f"Address to serve on. Default: {LOOPBACK}.", metavar="HOST")
    yield _option(
        "port",
        "--port",
        "Port to serve on; 0 picks one. Default: 8080.",
        type=Parsed(whole(0, 65535), "N"),
    )
    yield _option(
        "api_key",
        "--api-key",
        "Require this key, or one of several with commas between them. `serve` also reads "
        "TIGHTFIT_API_KEY.",
        metavar="KEY",
    )
    yield _option(
        "alias",
        "-a --alias",
        "The model's name in the API. Further names may follow, after commas.",
        metavar="NAME",
    )
    yield _option(
        "mix",
        "--for",
        f"The kind of turn to make fast. Default: {USUAL_MIX}, or what a profile was tuned for.",
        type=Parsed(one_of(*MIXES), "|".join(MIXES)),
    )
    yield _option(
        "force", "--force", "Start although the estimate says that it does not fit.", is_flag=True
    )
    yield _option("no_profile", "--no-profile", "Ignore what `tune` found.", is_flag=True)
    yield _option("no_pager", "--no-pager", "Leave paging to the OS.", is_flag=True)
    yield _option(
        "total_context",
        "-c --ctx-size",
        "As in llama.cpp: the context of all slots together; 0 for the model's own.",
        type=Parsed(parse_tokens, "TOKENS"),
    )
    yield _option("mmproj", "-mm --mmproj", "Vision projector.", metavar="FILE")
    yield _option(
        "no_mmproj", "--no-mmproj --no-mmproj-auto", "Load no vision projector.", is_flag=True
    )
    yield _option("cpu_moe", "-cmoe --cpu-moe", "Keep all experts in RAM.", is_flag=True)
    for name, knob in KNOBS.items():
        if knob.parse:
            parsed, flags = Parsed(knob.parse, knob.metavar), " ".join(knob.spellings)
            yield _option(name, flags, knob.help, type=parsed, multiple=knob.repeats)
        else:
            pairs = [*knob.flags, *(f" /{flag}" for flag in knob.off_flags)]
            yield click.Option([name, *pairs], help=knob.help, is_flag=True, default=None)


def model_options(command: click.Command) -> click.Command:
    """Put MODEL first and the shared flags last. Their values arrive as keyword arguments."""
    command.params = [click.Argument(["model"]), *command.params, *shared_options()]
    return command


@dataclass(frozen=True)
class Request:
    """The shared arguments, parsed."""

    spec: str
    projector: Path | None
    goal: Goal
    setup: Setup
    uses_profile: bool = True

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Request":
        values = values | {
            n: sum(values[n] or (), ()) or None for n, k in KNOBS.items() if k.repeats
        }
        pinned = {name: values[name] for name in KNOBS if values[name] is not None}
        if values["cpu_moe"]:
            pinned["cpu_moe_layers"] = ALL_LAYERS
        if values["mmproj"] and values["no_mmproj"]:
            raise BadInput("--mmproj and --no-mmproj contradict each other. Give only one.")
        if values["mmproj"] or values["no_mmproj"]:
            pinned["vision"] = not values["no_mmproj"]
        goal = Goal(
            pinned,
            values["total_context"],
            values["ram"],
            values["vram"],
            pager=not values["no_pager"],
            mix=values["mix"],
            force=values["force"],
        )
        projector = expand_user(values["mmproj"]) if values["mmproj"] else None
        setup = Setup(values["engine"], tuple(dict.fromkeys(sum(values["rpc"], ()))))
        return cls(values["model"], projector, goal, setup, not values["no_profile"])

    def open_chat_model(self, download: bool = True) -> Model:
        model = self.open_model(download)
        if self.goal.pinned.get("pooling", model.pooling):
            raise BadInput(
                f"{model.name} embeds or reranks, and writes no text. Use it with `tightfit serve`."
            )
        return model

    def open_model(self, download: bool = True) -> Model:
        if self.setup.engine:  # a mistyped one is reported before any download
            named_driver(self.setup.engine)
        projector = self.projector and load_projector(self.projector)
        with terminal_progress() as progress:
            model = locate(self.spec, progress, download=download)
            model = with_companions(model, self.goal.pinned, progress, download=download)
        return replace(model, projector=projector) if projector else model
