"""The words of the `tightfit` command that replaces a script's."""

from tightfit.doctor.examine import Verdict
from tightfit.doctor.scripts.invocation import UNKNOWN, shown
from tightfit.doctor.scripts.llama_bench import BENCH
from tightfit.doctor.secrets import quotable_words
from tightfit.settings import KNOBS
from tightfit.units import MiB

_INSTEAD = {"llama-cli": "run", BENCH: "bench"}


def suggested_words(verdict: Verdict, model: str | None) -> list[str]:
    """`model` stands in for the script's. MODEL and KEY are for the user to fill in."""
    rewrite, program = verdict.rewrite, verdict.case.launch.invocation.program
    if (invocation := verdict.case.launch.invocation).is_own:
        return ["tightfit", *quotable_words([*map(shown, invocation.words)])]
    named = model or (rewrite.model if rewrite.model and UNKNOWN not in rewrite.model else "MODEL")
    goal, listen, serves = rewrite.goal, rewrite.listen, program not in _INSTEAD
    words = ["tightfit", _INSTEAD.get(program, "serve"), f"./{named}" if named[0] == "-" else named]
    valued: dict[str, object] = {"--ctx-size": goal.total_context, "--vram": goal.vram}
    valued["--ram"] = goal.ram and f"{goal.ram // MiB}M"
    if rewrite.projector and UNKNOWN not in rewrite.projector:
        valued["--mmproj"] = rewrite.projector
    for name, value in goal.pinned.items():
        if name == "context" and program == BENCH:  # it is only that of llama-bench's tests
            continue
        if name == "vision":
            words += ["--no-mmproj"] * (not value and not rewrite.projector)
        elif isinstance(value, bool):
            words.append(KNOBS[name].switch(value))
        elif name != "engine_args":
            words += (
                word for text in KNOBS[name].texts(value) for word in (KNOBS[name].flags[0], text)
            )
    valued["--rpc"] = rewrite.rpc
    if serves:
        valued |= {"--host": listen.host, "--port": listen.port, "--alias": listen.alias}
        valued["--api-key"] = "KEY" if listen.locked else None
    for flag, value in valued.items():
        words += [] if value is None else [flag, str(value)]
    passed = goal.pinned.get("engine_args")
    return [*words, "--", *passed] if passed else words
