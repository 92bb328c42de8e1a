"""tightfit, stock llama.cpp and the same engine with the whole model in RAM, side by side.

    uv run python benchmarks/speed.py big.gguf granite.gguf

Run nothing else meanwhile. Exits with 1 if a target is missed or the arms' tokens differ.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from arms import Arm, filled_arms, large_model_arms, real_routing_arms
from harness import Result, complete, started
from table import Results, print_tables
from tightfit.machine.disk import measure_bandwidth


def run(arm: Arm, homes: Path) -> dict[str, Result]:
    environment = {"TIGHTFIT_HOME": str(homes / arm.home)} if arm.home else {}
    with started(arm.command, arm.model, arm.gib, environment) as server:
        answers = {name: complete(server, *request) for name, request in arm.requests.items()}
        if bool(server.pager().get("bytes_preloaded")) != arm.has_hot_set:
            sys.exit("A saved hot set was missing, or left over. Start again with a new journal.")
        return answers


def read_journal(path: Path) -> Results:
    results: Results = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        name, answers = json.loads(line)
        results.setdefault(name, []).append({key: Result(**each) for key, each in answers.items()})
    return results


def take_turns(arms: dict[str, Arm], repetitions: int, journal: Path) -> None:
    for repetition in range(repetitions):
        for name, arm in arms.items():
            if len(read_journal(journal).get(name, ())) > repetition:
                continue
            answers = run(arm, journal.with_name(f"{journal.name}.homes") / str(repetition))
            with journal.open("a", encoding="utf-8") as file:
                print(json.dumps([name, answers], default=asdict), file=file)
            speeds = (f"{key} {r.prefill_tps:.1f}/{r.decode_tps:.2f}" for key, r in answers.items())
            print(f"{name}: {', '.join(speeds)}", file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the 21 GB stand-in")
    parser.add_argument("granite", type=Path, help="as `tightfit pull` prints it")
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--depth", type=int, default=4096, help="of the filled context")
    parser.add_argument("--journal", type=Path, help="keep the runs here, and resume from it")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        journal = args.journal or Path(folder, "journal")
        arms = real_routing_arms(args.granite) | large_model_arms(args.model)
        take_turns(arms, args.repetitions, journal)
        take_turns(filled_arms(args.model, args.depth, args.repetitions), 1, journal)
        passed = print_tables(read_journal(journal), args.depth)
    if bandwidth := measure_bandwidth(args.model, seconds=5):
        print(f"\nThe disk reads {bandwidth / 1e9:.1f} GB/s, in 4 MiB reads one after another.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
