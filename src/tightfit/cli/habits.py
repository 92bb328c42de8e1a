"""Take a command line as people type it for llama.cpp, or say why a flag has no place here."""

import re

import click

_PLANNED = "the plan decides how the model is loaded and what stays in RAM"
_NOT_TAKEN = {
    **dict.fromkeys(("--mmap", "--no-mmap", "--mlock", "--load-mode", "-lm"), _PLANNED),
    **dict.fromkeys(("--fit", "-fit"), "tightfit does the fitting"),
    **dict.fromkeys(("-m", "--model", "-hf", "--hf-repo"), "name the model without a flag"),
    **dict.fromkeys(("-p", "--prompt"), "give `run` the prompt after the model, without a flag"),
}
_ALWAYS_ON = ("--jinja",)
_FLAG = re.compile(r"--?[a-z][a-z_-]*")


class ModelCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            flag: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for flag in (*option.opts, *option.secondary_opts)
        }
        words, rest = [], list(args)
        while rest and rest[0] != "--":
            flag, equals, value = rest.pop(0).partition("=")
            if _FLAG.fullmatch(flag):
                flag = flag.replace("_", "-")
                if flag in _ALWAYS_ON:
                    continue
                if flag not in takes_value:
                    _refuse(flag, ctx)
            words.append(flag + equals + value)
            if flag in ("-fa", "--flash-attn") and not equals and (not rest or _is_flag(rest[0])):
                words.append("on")  # it was a switch until 2025
            elif takes_value.get(flag) and not equals and rest:
                words.append(rest.pop(0))
        return super().parse_args(ctx, words + rest)


def _is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def _refuse(flag: str, context: click.Context) -> None:
    if flag in _NOT_TAKEN:
        raise click.UsageError(f"Leave out {flag}: {_NOT_TAKEN[flag]}.", context)
    if not flag.startswith("--"):  # click would read it as a short flag with a value attached
        raise click.NoSuchOption(flag, ctx=context)
