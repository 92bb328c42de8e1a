"""tightfit at each level of its kernels, against the engine with the whole model in RAM.

    uv run python benchmarks/speed.py big.gguf dense.gguf mix.gguf granite.gguf

Run nothing else meanwhile. Exits with 1 if a target is missed, or an arm was not as described.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil

from arms import DEPTH, LONG_CONTEXT, Arm, Models, all_arms, planned_speed, tightfit
from bandwidth import bytes_per_token, memory_bandwidth
from filled import fill
from harness import ROOT, STOCK, complete, started
from table import Journal, print_tables
from tightfit.machine.disk import measure_bandwidth
from tightfit.native.library import LEVEL_VARIABLE, cpu_levels


def serve(arm: Arm, scratch: Path) -> dict:
    is_bare = arm.command[: len(STOCK)] == STOCK
    command, environment, history = arm.command, arm.environment, []
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        if arm.filled and is_bare:
            command = [*command, "--slot-save-path", f"{arm.filled.folder}{os.sep}"]
        elif arm.filled:
            environment = environment | arm.filled.give_to(Path(home))
        with started(command, arm.model, arm.gib, environment) as server:
            if arm.filled:
                history = arm.filled.tokens
                if is_bare:
                    arm.filled.restore_in(server)
            answers = {}
            for name, (prompt, generate) in arm.requests.items():
                result = complete(server, history + prompt if history else prompt, generate)
                if history:
                    history = history + prompt + result.tokens
                    assert result.prompt_tokens <= len(prompt) + 1, "the context was read again"
                answers[name] = asdict(result)
            return answers


def experts_alone(model: Path, level: str) -> dict:
    command = [sys.executable, ROOT / "benchmarks" / "experts.py", model]
    return json.loads(subprocess.check_output(command, env=os.environ | {LEVEL_VARIABLE: level}))


def peer(llama_bench: list[str], model: Path, prompt: int, generate: int) -> dict:
    flags = {"-m": model, "-p": prompt, "-n": generate, "-t": psutil.cpu_count(logical=False)}
    flags |= {"-mmp": 0, "-r": 1, "-o": "json"}
    command = [*llama_bench, *(str(each) for pair in flags.items() for each in pair)]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    tests, _ = json.JSONDecoder().raw_decode(output[output.index("[\n") :])  # it may log there too
    return {f"prompt {t['n_prompt']}" if t["n_prompt"] else "decode": t["avg_ts"] for t in tests}


def read_journal(path: Path) -> Journal:
    journal: Journal = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        name, figures = json.loads(line)
        journal.setdefault(name, []).append(figures)
    return journal


def take_turns(steps: dict[str, Callable[[], object]], repetitions: int, path: Path) -> None:
    for repetition in range(repetitions):
        for name, step in steps.items():
            if len(read_journal(path).get(name, ())) <= repetition:
                print(f"{repetition + 1} of {repetitions}: {name}", file=sys.stderr, flush=True)
                line = json.dumps([name, step()])
                with path.open("a", encoding="utf-8") as file:
                    print(line, file=file)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("large", type=Path, help="the 21 GB stand-in")
    parser.add_argument("dense", type=Path, help="the 27B stand-in")
    parser.add_argument("mix", type=Path, help="the stand-in with Unsloth's mix of types")
    parser.add_argument("granite", type=Path, help="as `tightfit pull` prints it")
    parser.add_argument("--peer", type=Path, help="another engine's llama-bench")
    parser.add_argument("--peer-flags", default="", help='as in --peer-flags="-rtr 1"')
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--journal", type=Path, help="keep the runs here, and resume from it")
    args = parser.parse_args()
    models, levels = Models(args.large, args.dense, args.mix, args.granite), cpu_levels()

    # Beside the model, since the usual temporary folder may be in RAM.
    with tempfile.TemporaryDirectory(dir=args.large.parent) as folder:
        scratch, large = Path(folder), models.large
        small = tightfit(large, LONG_CONTEXT, "-ctk", "q8_0", "--ram", "5G")
        arms = all_arms(models, levels, fill(small, large, DEPTH, scratch / "filled"))
        steps = {name: partial(serve, arm, scratch) for name, arm in arms.items()}
        steps |= {f"experts, {level}": partial(experts_alone, large, level) for level in levels}
        if args.peer:
            llama_bench = [str(args.peer), *shlex.split(args.peer_flags)]
            steps["large, peer"] = partial(peer, llama_bench, large, 512, 64)
            steps["dense, peer"] = partial(peer, llama_bench, models.dense, 0, 16)
            steps["Granite, peer"] = partial(peer, llama_bench, models.granite, 512, 128)
        steps["plan"] = partial(planned_speed, large, 6)
        steps["memory"] = memory_bandwidth
        steps["disk"] = partial(measure_bandwidth, large, seconds=2)
        path = args.journal or scratch / "journal"
        take_turns(steps, args.repetitions, path)
        read = {
            name.partition(",")[0]: bytes_per_token(arm.model, DEPTH if arm.filled else 0)
            for name, arm in arms.items()
        }
        return int(not print_tables(read_journal(path), levels, read))


if __name__ == "__main__":
    sys.exit(main())
