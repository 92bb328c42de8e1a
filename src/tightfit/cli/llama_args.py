"""Take a command line as people type it for llama.cpp, and say what becomes of every flag."""

import difflib
import os
import re
from collections import deque

import click

from tightfit.cli.starting import say
from tightfit.engine.known_flags import SPELLINGS, KnownFlag
from tightfit.engine.other_flags import EQUIVALENTS, LEFT_OUT, REFUSED, owned_among
from tightfit.errors import BadInput
from tightfit.families import model_endings
from tightfit.home import expand_user
from tightfit.parsers import flag_in, is_scale
from tightfit.settings import KNOBS
from tightfit.text import read_text

_NAMES_THE_MODEL = ("--model", "--model-url", "--hf-repo", "--hf-file")
_ADDING_UP = ("api_key", "alias")  # as lists with commas
_ONCE_SWITCHES = ("--color", "--log-colors")
_DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_ENGINE_ARG = KNOBS["engine_args"].flags[0]


class ModelCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        line = _CommandLine(ctx, self.get_params(ctx))
        words = line.read(args)
        if not ctx.resilient_parsing:  # which completes a command in the shell
            if line.problems:
                raise click.UsageError("\n".join(dict.fromkeys(line.problems)), ctx)
            for reason, flags in line.left_out.items():
                say(f"Left out {', '.join(flags)}: {reason}.")
            for note in line.notes:
                say(note)
        return super().parse_args(ctx, words)


class _CommandLine:
    """Rewrites the words into those that click reads, and gathers what the user has to know."""

    def __init__(self, context: click.Context, params: list[click.Parameter]) -> None:
        self.problems: list[str] = []
        self.left_out: dict[str, list[str]] = {}  # by the reason
        self.notes: list[str] = []
        self._context, self._words = context, list[str]()
        self._model: dict[str, str] = {}
        self._added: dict[str, list[str]] = {}  # the values of the flags that add up
        self._last: dict[str | None, str] = {}  # of each option
        self._takes_prompt = any(each.name == "prompt" for each in params)
        self._options = {
            flag: option
            for option in params
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }

    def read(self, args: list[str]) -> list[str]:
        rest = deque(args)
        while rest and (word := rest.popleft()) != "--":
            self._word(word, rest)
        arguments = self._after_dashes(list(rest))
        self._words += (f"{flag}={','.join(values)}" for flag, values in self._added.items())
        self._without_idle_draft_length()
        if args:
            self._note_variables()
        return [*self._named_model(), *self._words, *(["--", *arguments] if arguments else ())]

    def _word(self, word: str, rest: deque[str]) -> None:
        typed = flag_in(word)
        if not typed and (meant := self._with_hyphens(word)):
            self.problems.append(f"{word} starts with a typographic dash. Type it as {meant}.")
        if not typed or (re.match(r"-[a-z]\d", word) and word[:2] in self._options):  # as -c4096
            self._words.append(word)
            return
        flag, attached = typed.replace("_", "-"), word[len(typed) + 1 :] if "=" in word else None
        if option := self._options.get(flag):
            self._own(flag, option, attached, rest)
        elif known := SPELLINGS.get(flag):
            values = [] if attached is None else [attached]
            while len(values) < known.values and self._has_value(rest):
                values.append(rest.popleft())
            if len(values) == known.values or (known.name in _ONCE_SWITCHES and not values):
                self._of_llama_cpp(flag, known, values)
            else:
                self.problems.append(f"{flag} takes {'a' if known.values else 'no'} value.")
        elif commands := self._commands_with(flag):
            self.problems.append(f"{flag} is for {' and '.join(commands)}. Leave it out here.")
        else:
            self.problems.append(self._unknown(flag))

    def _has_value(self, rest: deque[str]) -> bool:
        """Whether a value is next. It is missing where a shell's variable was empty."""
        flag = (flag_in(rest[0]) or rest[0]).replace("_", "-") if rest else "--"
        return not (flag == "--" or flag in self._options or flag in SPELLINGS)

    def _with_hyphens(self, word: str) -> str | None:
        """Return the flag that a word was before a web page changed its dashes."""
        bare = word.lstrip(_DASHES)
        meant = (flag for flag in (f"-{bare}", f"--{bare}") if bare != word and flag != word)
        return next((flag for flag in meant if flag in self._options or flag in SPELLINGS), None)

    def _own(self, flag: str, option: click.Option, value: str | None, rest: deque[str]) -> None:
        if value is None and option.name == "flash_attention" and (not rest or flag_in(rest[0])):
            value = "on"  # it was a switch until 2025
        elif value is None and not option.is_flag:
            takes_next = bool(rest) if flag == _ENGINE_ARG else self._has_value(rest)
            value = rest.popleft() if takes_next else None
        if value and flag == "--lora-scaled" and rest and is_scale(rest[0]):
            value += f":{rest.popleft()}"  # as it was written until December 2025
        if option.is_flag != (value is None):
            self.problems.append(f"{flag} takes {'no' if option.is_flag else 'a'} value.")
        if value is None:
            self._words.append(flag)
            return
        knob = KNOBS.get(str(option.name))
        if knob and value in knob.unusable:
            self._leave_out(
                f"{flag} {value}", "tightfit cannot plan with that, and uses its default"
            )
            return
        if option.name == "spec_type" and "," in value and self._context.info_name != "bench":
            kinds = value.split(",")
            value = next((kind for kind in kinds if kind.startswith("draft-")), kinds[-1])
            self.notes.append(f"Only one kind of drafts runs at a time, so {flag} is {value}.")
        try:
            option.type.convert(value, option, self._context)
        except click.BadParameter as error:
            self.problems.append(error.format_message())
        self._last[option.name] = value
        if flag == _ENGINE_ARG:
            self._to_the_engine([value])
        elif option.name in _ADDING_UP:
            self._added.setdefault(option.opts[-1], []).append(value)
        else:
            self._words += flag, value

    def _without_idle_draft_length(self) -> None:
        kind, tokens = self._last.get("spec_type", ""), self._last.get("draft_tokens", "0")
        if tokens != "0" and kind.startswith("ngram-") and "," not in kind:
            flag = KNOBS["draft_tokens"].flags[0]
            self._leave_out(flag, "it is only for a draft model and for MTP")
            self._words += flag, "0"

    def _note_variables(self) -> None:
        for name in sorted(name for name in os.environ if "LLAMA_ARG_" in name):
            self._leave_out(name, "the plan would not count variables, so give their flags")
        has_key = "--api-key" in self._added or os.environ.get("TIGHTFIT_API_KEY")
        if os.environ.get("LLAMA_API_KEY") and self._context.info_name == "serve" and not has_key:
            self._leave_out("LLAMA_API_KEY", "give the key to --api-key or TIGHTFIT_API_KEY")

    def _of_llama_cpp(self, flag: str, known: KnownFlag, values: list[str]) -> None:
        name = known.name
        if name in _NAMES_THE_MODEL:
            self._model[name] = values[0]
        elif name == "--hf-token":
            os.environ["HF_TOKEN"] = values[0]
        elif name == "--offline":
            os.environ["HF_HUB_OFFLINE"] = "1"
        elif name == "--api-key-file":
            self._key_file(values[0])
        elif name in EQUIVALENTS:
            self._equivalent(flag, EQUIVALENTS[name], values)
        elif name in REFUSED:
            self.problems.append(f"{flag} is not taken: {REFUSED[name]}.")
        elif known.setting:
            self._leave_out(flag, f"it means nothing to `{self._context.info_name}`")
        elif flag == "--jinja":  # which nearly every command has
            pass
        elif name in LEFT_OUT or known.instead:
            self._leave_out(flag, LEFT_OUT.get(name, "llama.cpp has removed it"))
        else:
            self._to_the_engine([flag, *values])

    def _equivalent(self, flag: str, equivalent: str, values: list[str]) -> None:
        ours, *implied = equivalent.split()
        if ours not in self._options:
            self._leave_out(flag, f"it is `tightfit serve {ours}`")
        elif ours == "--idle-unload" and values[0] == "-1":
            self._leave_out(f"{flag} -1", f"a model stays loaded unless you give {ours}")
        elif ours == "--allow-origin" and values[0] == "localhost":
            self._leave_out(f"{flag} localhost", f"other origins need {ours} anyway")
        else:
            self.notes.append(f"{flag} is taken as tightfit's {equivalent}.")
            texts = implied or values
            texts = [f"{texts[0]}s"] if ours == "--idle-unload" else texts
            for text in texts[0].split(",") if self._options[ours].multiple else texts:
                self._own(ours, self._options[ours], text, deque())

    def _key_file(self, name: str) -> None:
        try:
            lines = [line.strip() for line in read_text(expand_user(name)).splitlines()]
        except BadInput as error:
            self.problems.append(f"--api-key-file: {error}")
            return
        if keys := [line for line in lines if line and not line.startswith("#")]:
            self._added.setdefault("--api-key", []).extend(keys)
        else:
            self.problems.append(f"--api-key-file {name} holds no key. Put one on each line.")

    def _named_model(self) -> list[str]:
        path, address, repository, file = map(self._model.get, _NAMES_THE_MODEL)
        if file and not repository:
            self.problems.append("--hf-file names a file in a repository. Name that with -hf.")
        if repository and file:
            repository = f"{repository.partition(':')[0]}:{file}"
        named = [each for each in (path, address, repository) if each is not None]
        for other in named[1:]:
            self._leave_out(other, f"the model is {named[0]}")
        return [f"./{each}" if each.startswith("-") else each for each in named[:1]]

    def _after_dashes(self, words: list[str]) -> list[str]:
        """Send the words from the first flag on to the engine, and return the arguments before."""
        starts = (i for i, word in enumerate(words) if flag_in(word) and not _is_model(word))
        start = next(starts, len(words))
        if self._takes_prompt and start == len(words) - 1 and words[-1] not in SPELLINGS:
            return words  # a prompt that starts with a dash
        self._to_the_engine(words[start:])
        return words[:start]

    def _to_the_engine(self, words: list[str]) -> None:
        for flag in owned_among(words):
            self.problems.append(
                f"tightfit has to know {flag}. Give it before `--`, and without {_ENGINE_ARG}."
            )
        self._words += (f"{_ENGINE_ARG}={word}" for word in words)

    def _leave_out(self, flag: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(flag)

    def _commands_with(self, flag: str) -> list[str]:
        root = self._context.find_root()
        if not isinstance(group := root.command, click.Group):
            return []
        commands = (group.get_command(root, name) for name in group.list_commands(root))
        return [
            f"`tightfit {command.name}`"
            for command in commands
            if command and any(flag in each.opts + each.secondary_opts for each in command.params)
        ]

    def _unknown(self, flag: str) -> str:
        known = [*self._options, *(each for each in SPELLINGS if not SPELLINGS[each].instead)]
        bare = {each.lstrip("-"): each for each in reversed(known)}
        close = difflib.get_close_matches(flag.lstrip("-").lower(), bare, n=1, cutoff=0.85)
        if close:
            return f"No such option: {flag}. Did you mean {bare[close[0]]}?"
        return f"No such option: {flag}. If your llama-server has it, put it after `--`."


def _is_model(word: str) -> bool:
    return word.lower().endswith(model_endings()) and "=" not in word
