"""`tightfit bench` on real engines and servers. No test asserts a speed."""

import json
import re
import signal
import subprocess
from statistics import fmean, stdev

import psutil
import pytest

from support.command import TIGHTFIT, eventually, posix_signals, serving, tightfit
from support.plain_server import plain_server

pytestmark = pytest.mark.usefixtures("fresh_home")
QUICK = ("-t", "1", "--context", "2k", "-r", "2")


def results(*arguments, status=0):
    done = tightfit("bench", *arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)["results"]


def computed(result):
    return [(each["cached_tokens"], each["prompt_tokens"]) for each in result["samples"]]


def test_llama_benchs_flags_give_its_tests_with_all_their_figures(dense):
    rows = results(dense, *QUICK, "-p", "64", "-n", "8", "-pg", "48,6", "-d", "0,256")
    names = ["pp64", "tg8", "pp48+tg6"]
    assert [row["test"] for row in rows] == [*names, *(f"{name} @ d256" for name in names)]
    assert [(bool(row["prefill_tps"]), bool(row["decode_tps"])) for row in rows[:3]] == [
        *((True, False), (False, True), (True, True))
    ]
    assert computed(rows[0]) == [(0, 64)] * 2
    assert computed(rows[3]) == [(256, 64)] * 2
    both = rows[2]
    speeds = [5 / sample["decode_seconds"] for sample in both["samples"]]
    assert (both["decode_tps"], both["decode_tps_spread"]) == (fmean(speeds), stdev(speeds))
    assert both["first_token_seconds"] > both["samples"][0]["prefill_seconds"] / 100
    assert both["peak_ram"] > dense.stat().st_size
    assert both["bytes_read"] is not None
    assert both["model"]["size"] == dense.stat().st_size
    assert both["engine"]["version"].startswith("xllamacpp 20")
    assert (both["settings"]["threads"], both["settings"]["context"]) == (1, 2048)
    assert both["machine"]["cores"] > 0


def test_a_hybrid_model_goes_back_to_its_depth_for_each_repetition(tiny_mtp):
    (row,) = results(tiny_mtp, *QUICK, "-p", "0", "-n", "0", "-pg", "64,16", "-d", "600")
    assert computed(row) == [(600, 64)] * 2
    assert 0 <= row["draft_acceptance"] <= 1


def test_a_sweep_runs_each_combination_and_one_that_fails_is_a_row(dense):
    flags = ("-p", "32", "-n", "0", "-r", "1", "-t", "1", "--context", "1k")
    rows = results(dense, *flags, "--no-repack", "0,1", "--ram", "1M,2G", status=1)
    assert [row["varied"] for row in rows] == [
        {"--ram": ram, "-nr": off} for off in "01" for ram in ("1M", "2G")
    ]
    assert ["MiB more than" in (row["error"] or "") for row in rows] == [True, False] * 2
    assert [row["settings"]["repack"] for row in rows[1::2]] == [True, False]


def test_the_context_grows_to_hold_the_workload_unless_it_was_given(tiny):
    flags = (tiny, "-t", "1", "-r", "1", "-n", "0", "-p", "16,4000")
    short, long = results(*flags, "--context", "2k", status=1)
    assert short["prefill_tps"] > 0
    assert "needs 4,002 tokens of context, and there are 2,048" in long["error"]


@posix_signals
def test_an_engine_that_dies_costs_one_row_and_ctrl_c_keeps_the_rest(tiny):
    flags = ("-t", "1", "--context", "64k", "-r", "1", "-p", "0", "-n", "60000,4,59000")
    process = psutil.Popen(
        [*TIGHTFIT, "bench", str(tiny), *flags], stderr=subprocess.PIPE, encoding="utf-8"
    )
    for line in process.stderr:
        if line.startswith("Measuring tg60000"):
            eventually(process.children)[0].kill()
        elif line.startswith("Measuring tg59000"):
            process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    died, fine = results("--from", "last")
    assert "The engine was killed" in died["error"]
    assert (died["decode_tps"], fine["decode_tps"] > 0) == (None, True)


def test_an_ids_file_is_the_prompt_and_names_the_workload(tiny, tmp_path):
    (ids := tmp_path / "a.ids").write_text(" ".join(map(str, range(300, 400))), encoding="utf-16")
    fits, lacks = results(tiny, *QUICK, "--corpus", ids, "-p", "100,101", "-n", "0", status=1)
    assert computed(fits) == [(0, 100)] * 2
    assert re.fullmatch("ids-[0-9a-f]{12}", fits["source"])
    assert "--corpus has 100 ids" in lacks["error"]


def test_the_short_suite_counts_reasoning_and_recall_fails_on_the_stand_in(tiny):
    *short, recall = results(tiny, *QUICK[:4], "-r", "1", "--suite", "short,recall", status=1)
    assert [row["source"] for row in short] == ["chinese", "code", "list"]
    assert all(row["reasoning_tokens"] > 0 and computed(row)[0][0] == 0 for row in short)
    assert [fact["found"] for fact in recall["recall"]] == [False] * 5
    assert recall["n_depth"] == 1536 < sum(computed(recall)[0]) < 2048


@pytest.mark.slow
def test_recall_passes_on_granite(granite):
    (recall,) = results(granite, "--context", "4k", "--suite", "recall", "-d", "1k")
    assert [fact["found"] for fact in recall["recall"]] == [True] * 5


def test_saved_conversations_do_not_leak_into_a_servers_figures(dense):
    with serving(dense, "-t", "1", "--context", "4k", "--api-key", "k") as server:
        flags = ("--url", f"{server.url}/v1/", "-p", "300", "-n", "0", "-d", "0,600", "-r", "2")
        assert "wants another key" in tightfit("bench", *flags).stderr
        for _ in range(2):
            shallow, deep = results(*flags, "--api-key", "k")
            assert computed(shallow) == [(0, 300)] * 2
            assert all(300 >= new > 290 for _, new in computed(deep))
    assert shallow["samples"][0]["clock"] == "engine"


def test_an_external_llama_server_is_measured_too(dense, llama_server):
    flags = ("--engine", llama_server, "--vram", "0", "-p", "64", "-n", "8", "-d", "128")
    prompt, answer = results(dense, *QUICK, *flags)
    assert computed(prompt) == [(128, 64)] * 2
    assert answer["samples"][0]["generated_tokens"] == 8
    assert llama_server not in json.dumps(prompt)


def test_a_plain_server_is_timed_by_the_client_past_its_cache():
    with plain_server() as server:
        (row,) = results("--url", server.url, "-p", "0", "-n", "0", "-pg", "400,20", "-r", "3")
        assert max(server.cached) == 0
        (deep,) = results("--url", server.url, "-p", "100", "-n", "0", "-d", "500", "-r", "1")
    assert (row["source"], row["samples"][0]["clock"]) == ("corpus-1 as chat", "client")
    assert [new for _, new in computed(row)] == pytest.approx([400] * 3, rel=0.1)
    assert row["decode_tps"] == fmean(19 / sample["decode_seconds"] for sample in row["samples"])
    assert computed(deep)[0] == pytest.approx((500, 100), rel=0.2)


def test_a_server_that_hides_its_cache_gets_no_prefill_figure_at_depth():
    with plain_server(tells_cached=False) as server:
        done = tightfit("bench", "--url", server.url, "-p", "99", "-n", "0", "-d", "500", "-r", "1")
    assert "did not show that it reused the depth" in done.stdout
    assert "prompt t/s" not in done.stdout


def test_a_server_that_cuts_the_prompt_gets_no_figure():
    with plain_server(context=2048) as server:
        (row,) = results("--url", server.url, "-p", "8000", "-n", "0", "--no-warmup", status=1)
    assert (row["prefill_tps"], "counted 2,048 prompt tokens" in row["error"]) == (None, True)


WORD, END = {"delta": {"content": "a"}}, {"finish_reason": "length"}


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([{"choices": [WORD] * 256}, {"choices": [END]}], "sent an answer in one piece"),
        ([{"choices": [WORD]}], "failed: The server's answer broke off"),
        ([{"choices": [{"delta": {"content": ["a"]}}]}], "not as its API has it"),
        ([{"choices": [END], "timings": {"prompt_n": 1, "prompt_ms": None}}], "not as its API"),
    ],
)
def test_an_odd_answer_gets_a_note_and_no_speed(events, said):
    with plain_server(
        canned=b"".join(f"data: {json.dumps(e)}\n\n".encode() for e in events)
    ) as odd:
        done = tightfit("bench", "--url", odd.url, "--suite", "short", "-r", "1")
    assert (said in done.stdout, "t/s" in done.stdout) == (True, False)


def test_compare_gives_a_ratio_only_for_the_same_workload():
    with plain_server() as server:
        flags = ("bench", "--url", server.url, "-p", "0", "-r", "2")
        before = json.loads(tightfit(*flags, "-n", "20", "--json").stdout)
        after = json.loads(tightfit(*flags, "-n", "20,30", "--json", "--compare", "last").stdout)
    same, other = after["comparison"]
    speeds = after["results"][0]["decode_tps"], before["results"][0]["decode_tps"]
    assert [each["ratio"] for each in same["ratios"]] == [speeds[0] / speeds[1]]
    assert (other["ratios"], other["obstacles"]) == ([], ["the answer is 30, and was 20"])
    listed = json.loads(tightfit("bench", "--list", "--json").stdout)["runs"]
    assert [run["id"] for run in listed] == [before["id"], after["id"]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ((), "Give one of"),
        (("m.gguf", "--list"), "Give one of"),
        (("--from", "nothing"), "No stored run or file matches"),
        (("--url", "ftp://x"), "not a server's address"),
        (("--url", "127.0.0.1:1", "-t", "4"), "Leave out --threads"),
        (("m.gguf", "-p", "0", "-n", "0"), "nothing to measure"),
        (("m.gguf", "-p", "96,000"), "without commas"),
        (("m.gguf", "-pg", "512"), "like 512,128"),
        (("m.gguf", "-t", "8-4"), "does not count upwards"),
        (("m.gguf", "--report", "m.gguf"), "Add .html"),
    ],
)
def test_bad_input_is_named(flags, said):
    done = tightfit("bench", *flags)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
