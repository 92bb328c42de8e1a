"""The doctor on NInfer's commands and logs, as its interface is described. No real one has run."""

import json
import shlex
import subprocess

import pytest

from support.command import tightfit
from support.doctor import plan_of, report, rig, run, said
from support.ninfer import without_cards, write_model

PUBLISHED = (
    "./ninfer-serve m.ninfer --max-context 131072 --kv-capacity 131072 --prefill-chunk 1792 \\\n"
    "--kv-dtype q4 --spec mtp --draft-tokens 3 --embedding-host --vision --vision-max-tokens 2048"
)
STAMP = "[2026-06-01 10:00:00.123] [error] ninfer-serve: "
USAGE = "\nusage: ninfer-serve <model.ninfer> [--host H] [--api-key KEY]"


@pytest.fixture(scope="module")
def model(folder):
    return write_model(folder / "examined.ninfer")


def test_the_published_profile(model):
    found = report(PUBLISHED, "rtx5080", model)
    assert (said(found), found["commands"][0]["reservation"]) == ({}, 2_938_879_232)
    assert "2,938,879,232" in said(found, "info")["vram-tight"]
    assert plan_of(found, "rtx5080")["settings"] == found["settings"]


def test_what_only_a_script_can_ask_for_is_counted(model):
    def tier(flags):
        return report(f"{PUBLISHED} {flags}", "rtx5080", model)["commands"][0]["gpus"][0]

    plain = tier("")
    assert tier("--lm-head-draft")["weights"] - plain["weights"] == 357_040_128
    assert tier("--kv-capacity auto")["other"] - plain["other"] == 2**30
    assert tier("--max-concurrency 2 --kv-capacity 196608")["kv"] == 196_608 * 16 * 1088


def test_too_much_gets_a_command_that_fits(model):
    script = "ninfer-serve m.ninfer --max-context 131072 --vision --host 0.0.0.0"
    found = report(script, "rtx5080", model)
    assert set(said(found)) == {"vram-overflow", "unlimited-vision", "open-to-network"}
    planned = plan_of(found, "rtx5080")
    assert (planned["fits"], planned["settings"]["context"]) == (True, 131_072)


@pytest.mark.parametrize(
    ("flags", "machine", "code"),
    [
        ("", "gtx1060", "unsupported-gpu"),
        ("--max-contxt 1", "rtx5080", "unknown-flag"),
        ("--api-key=correct-horse", "rtx5080", "flag-syntax"),
        ("--prefill-chunk 100", "rtx5080", "bad-value"),
        ("--vision 2048", "rtx5080", "stray-argument"),
        ("--api-key a correct-horse", "rtx5080", "stray-argument"),
        ("--kv-capacity 4096", "rtx5080", "bad-value"),
        ("--kv-capacity 16384", "rtx5080", "bad-value"),
        ("--spec mtp", "rtx5080", "bad-value"),
        ("--port 99999", "rtx5080", "bad-value"),
        ("--kv-dtype q4 --kv-dtype $KV", "rtx5080", "unresolved-value"),
        ("--kv-dtype q8_0", "rtx5080", "bad-value"),
        ("--max-context $(cat n)", "rtx5080", "unresolved-value"),
    ],
)
def test_mistakes(model, flags, machine, code):
    found = report(f"ninfer-serve m.ninfer {flags}", machine, model)
    assert code in said(found, "error", "info")
    assert "correct-horse" not in json.dumps(found)


@pytest.mark.parametrize("form", ["sh", "bat", "ps1"])
def test_what_plan_emits_reads_back(model, form):
    plan = ("plan", model, "--machine", rig("rtx5080"), *shlex.split("--context 100k --temp 0.5"))
    found = report(run(*plan, "--emit", form).stdout, "rtx5080")
    assert found["settings"] == json.loads(run(*plan, "--json").stdout)["settings"]
    assert said(found) == {}


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        (
            f"{STAMP}requested Engine runtime reservation requires 2938879232 bytes, but only "
            f"2757591040 bytes are available for runtime capacity{USAGE}",
            "out-of-vram",
            "173 MiB short",
        ),
        (f"{STAMP}CUDA Graph preparation consumed 9 bytes", "cuda-graphs", "--no-cuda-graph."),
        (
            f"{STAMP}Qwen3.6 family runtime requires compute capability 12.0",
            "unsupported-gpu",
            "50",
        ),
        (f"{STAMP}[req 3] slice range out of bounds", "prefix-reuse-bug", "--no-prefix-reuse"),
        (
            '{"schema_version":10,"result":{"finish_reason":"output_limit",'
            '"completion_tokens":768,"reasoning_tokens":768}}',
            "thinking-used-budget",
            "empty",
        ),
    ],
)
def test_logs(line, code, words):
    found = report(line, "rtx5080")
    assert (list(said(found)), found["commands"]) == ([code], [])
    assert words in said(found)[code]


def test_a_missing_engine_gets_the_steps(model):
    flags = {"stdin": subprocess.DEVNULL, "env": without_cards(PATH="")}
    done = tightfit("doctor", "--model", model, "--json", **flags)
    assert (done.returncode, "CUDA" in said(json.loads(done.stdout))["engine-broken"]) == (1, True)
