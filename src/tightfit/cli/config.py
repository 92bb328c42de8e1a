"""`serve --config`: models and their settings in TOML. Its keys are the flags without dashes."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tightfit.cli.lineup import ModelEntry
from tightfit.engine.other_flags import owned_among
from tightfit.errors import BadInput
from tightfit.families import model_endings
from tightfit.home import expand_user
from tightfit.parsers import scaled_paths, write_adapters
from tightfit.settings import KNOBS
from tightfit.toml import read_toml

FORMAT = 1
_NOT_IN_A_FILE = ("config", "script", "entry", "help", "as_json")
_FOR_THE_SERVER = (
    *("host", "port", "api_key", "allow_anyone", "origins"),
    *("folder", "quota", "no_conversations"),
)
_PATHS = (
    "model",
    "draft_model",
    "mmproj",
    "folder",
    "engine",
    *(name for name, knob in KNOBS.items() if knob.is_file),
)
_EXAMPLE = "Add a table like [models.NAME], with a line like model = 'file.gguf'."


def read_config(path: Path, command: click.Command) -> tuple[dict[str, Any], list[ModelEntry]]:
    """Return the values at its top, which are common to all models, and the models."""
    hint = 'Put text in quotes, as in ram = "6G", and a Windows path in single quotes.'
    document = read_toml(path, hint)
    try:
        return _Reader(command, path.absolute().parent).read(document)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _plain(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("_", "-")


class _Reader:
    def __init__(self, command: click.Command, folder: Path) -> None:
        self._folder = folder
        self._options = {
            flag.lstrip("-"): (option, flag in option.opts)
            for option in command.params
            if isinstance(option, click.Option) and option.name not in _NOT_IN_A_FILE
            for flag in (*option.opts, *option.secondary_opts)
        }

    def read(self, document: dict[str, Any]) -> tuple[dict[str, Any], list[ModelEntry]]:
        if str(document.pop("version", FORMAT)) != str(FORMAT):
            raise BadInput(f"this tightfit reads version {FORMAT}. Upgrade it, or correct that.")
        tables = document.pop("models", None)
        if not (tables and isinstance(tables, dict)):
            raise BadInput(f"it names no model. {_EXAMPLE}")
        return self._values(document, ""), [self._entry(*each) for each in tables.items()]

    def _entry(self, name: str, table: Any) -> ModelEntry:
        table, place = {"model": table} if isinstance(table, str) else table, f" of {name!r}"
        if not isinstance(table, dict) or not name.strip():
            raise BadInput(f"models.{name} is not a model. {_EXAMPLE}")
        tables = (key for key, value in table.items() if isinstance(value, dict))
        if inner := next((key for key in tables if _plain(key) not in self._options), None):
            raise BadInput(f'a name with a dot needs quotes. Write [models."{name}.{inner}"].')
        model, aliases = table.pop("model", None), table.pop("aliases", [])
        aliases = [aliases] if isinstance(aliases, str) else aliases
        if not (isinstance(model, str) and model.strip()):
            raise BadInput(f"{name!r} lacks its file. Add a line like model = 'file.gguf'.")
        if not (isinstance(aliases, list) and all(isinstance(each, str) for each in aliases)):
            raise BadInput(f'aliases{place} must be names. Write them like ["a", "b"].')
        values = self._values(table, place)
        if misplaced := [
            key for key in table if self._option(key, place)[0].name in _FOR_THE_SERVER
        ]:
            raise BadInput(
                f"{misplaced[0]} is for the whole server. Move it above the first table."
            )
        aliases += [values["alias"]] if "alias" in values else []
        return ModelEntry(
            values | {"model": self._path(model, "model"), "alias": name}, tuple(aliases)
        )

    def _values(self, table: Mapping[str, Any], place: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in table.items():
            option, is_on = self._option(key, place)
            if (name := str(option.name)) in values:
                raise BadInput(f"{key}{place} sets what another key has set. Keep only one.")
            try:
                values[name] = self._value(option, is_on, value)
            except click.BadParameter as error:
                raise BadInput(f"{key}{place}: {error.message}") from None
        return values

    def _option(self, key: str, place: str) -> tuple[click.Option, bool]:
        if found := self._options.get(plain := _plain(key)):
            return found
        close = difflib.get_close_matches(plain, [*self._options, "model", "aliases"], 1, 0.75)
        hint = f"Did you mean {close[0]}?" if close and close != [plain] else ""
        raise BadInput(
            f"{key!r}{place} is not a setting. "
            + (hint or "The keys are the flags of `tightfit serve`, without their dashes.")
        )

    def _value(self, option: click.Option, is_on: bool, value: Any) -> Any:
        if option.is_flag:
            return click.BOOL.convert(str(value), option, None) == is_on
        if option.name == "template_arguments" and isinstance(value, dict):
            value = json.dumps(value, default=str)
        items: Sequence[Any] = value if isinstance(value, list) else [value]
        if any(isinstance(each, dict | list) for each in items):
            raise click.BadParameter("it must be a text or a number.")
        texts = [str(each).lower() if isinstance(each, bool) else str(each) for each in items]
        if option.name == "engine_args" and (owned := owned_among(texts)):
            raise click.BadParameter(f"tightfit has to know {owned[0]}. Give it its own key.")
        if option.name == "adapters":
            pairs = (pair for text in texts for pair in scaled_paths(text))
            texts = [write_adapters(((self._path(path, "lora"), x),)) for path, x in pairs]
        if option.multiple:
            return tuple(option.type.convert(text, option, None) for text in texts)
        text = ",".join(texts)
        text = self._path(text, str(option.name)) if option.name in _PATHS else text
        return option.type.convert(text, option, None)

    def _path(self, text: str, name: str) -> str:
        """A path starts from the file's folder. A model or an engine may also be a mere name."""
        if not text.isprintable():
            raise BadInput(
                f"{text!r} has a control character. Put a Windows path in single quotes."
            )
        beside = self._folder / expand_user(text)
        is_path = name not in ("model", "draft_model", "engine") or text.lower().endswith(
            model_endings()
        )
        return str(beside) if text and (is_path or beside.exists()) else text
