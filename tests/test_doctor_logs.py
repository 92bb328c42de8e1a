"""Engines' logs. The numbers are those of the field's failures; the lines are from reports."""

import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.command import eventually
from support.doctor import rig, run
from tightfit.doctor.examine import read_source
from tightfit.engine.failures import diagnose

FATAL = [
    (1, "allocating 1401.75 MiB on device 0: cudaMalloc failed: out of memory\n"
        "failed to initialize the context: failed to allocate compute pp buffers", "out-of-vram"),
    (3, "CUDA error: out of memory", "out-of-vram"),
    (19, "CUDA error: no kernel image is available for execution on the device",
        "wrong-cuda-build"),
    (19, "forward compatibility was attempted on non supported HW", "wrong-cuda-build"),
    (20, "CUDA error: invalid argument", "wrong-cuda-build"),
    (21, "quantized V cache was requested, but this requires Flash Attention", "bad-cache-type"),
    (23, "error loading model: missing tensor 'blk.40.ssm_conv1d.weight'", "engine-too-old"),
    (24, "check_tensor_dims: tensor 'blk.0.ssm_beta.weight' not found\n"
         "error loading model", "engine-too-old"),
    (25, "invalid split file name", "bad-model-file"),
    (25, "failed to load GGUF split from a-00002-of-00002.gguf", "bad-model-file"),
    (25, "model must be loaded with the first split", "bad-model-file"),
    (26, "data is not within the file bounds, model is corrupted or incomplete", "bad-model-file"),
    (0, "error: invalid argument: --no-mmap", "removed-flag"),
    (0, "CUDA error: an illegal memory access was encountered\n/a/ggml-cuda.cu:97: CUDA error\n"
        "Aborted (core dumped)", "gpu-fault"),
    (0, "CUDA error: the launch timed out and was terminated", "device-lost"),
    (0, "what():  vk::Device::waitForFences: ErrorDeviceLost", "device-lost"),
    (0, "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)\n"
        "llama_decode: failed to decode, ret = -3", "out-of-vram"),
    (0, "srv update_slots: decode() failed: bad allocation", "out-of-ram"),
    (0, "Failed to connect to 127.0.0.1:50052", "rpc-lost"),
    (0, "what():  Unexpected empty grammar stack after accepting piece: =", "bad-grammar"),
]  # fmt: skip
TELLING = [
    (2, "failed to fit params to free device memory: n_gpu_layers already set by user to 99, abort",
        "auto-fit-off"),
    (5, "CUDA0 compute buffer size of 549.3302 MiB, does not match expectation of 493.0000 MiB",
        "vram-tight"),
    (6, "[mtmd] estimated memory usage of mmproj is 2447.80 MiB", "vision-memory"),
    (7, "n_parallel is set to auto, using n_parallel = 4 and kv_unified = true", "default-slots"),
    (9, "size = 1040.00 MiB, K (q8_0):  680.00 MiB, V (q4_0):  360.00 MiB", "mixed-kv-types"),
    (10, "draft acceptance = 0.42000 (  42 accepted /   100 generated)", "drafts-may-slow"),
    (11, "fused Gated Delta Net (chunked) not supported, set to disabled", "fused-kernel-off"),
    (12, "forcing full prompt re-processing due to lack of cache data", "prompt-reprocessed"),
    (12, "erased invalidated context checkpoint", "prompt-reprocessed"),
    (13, "selected slot by LCP similarity, sim_best = 0.566", "prompt-prefix-changed"),
    (14, '{"n_restored":14906}\n{"timings":{"cache_n":0}}', "slot-save-unreliable"),
    (15, "done request: POST /slots/0 127.0.0.1 501", "slot-save-unreliable"),
    (16, "cache state: 1 prompts, 2460.007 MiB (limits: 1200.000 MiB)", "ram-overflow"),
    (16, "llm exited with code 137", "killed"),
    (17, "Killed", "killed"),
    (17, "[1]+  Killed                  nohup ./a", "killed"),
    (18, "loading model '/mnt/c/models/a.gguf'", "slow-model-path"),
    (19, "warning: no usable GPU found, --gpu-layers option will be ignored", "gpu-not-used"),
    (0, "slot update_slots: id 0 | slot context shift, n_keep = 1, n_left = 9", "context-full"),
    (0, "slot release: id 0 | stop processing: n_tokens = 4095, truncated = 1", "context-full"),
    (0, "srv send_error: task id = 1, error: Context size has been exceeded.", "context-too-small"),
    (0, "error: input (900 tokens) is too large to process. increase the physical batch size",
        "batch-too-small"),
    (0, 'got exception: {"error":{"message":"Failed to parse input at pos 7: a"}}',
        "unparsed-answer"),
    (0, 'got exception: {"error":{"message":"tools param requires --jinja flag"}}',
        "tools-need-jinja"),
    (0, "init: the tokens of sequence 0 in the input batch have inconsistent sequence positions:\n"
        "llama_decode: failed to decode, ret = -1", "cache-out-of-step"),
    (0, "srv operator(): unauthorized: Invalid API Key", "wrong-api-key"),
    (0, "warning: failed to mlock 4096-byte buffer: Cannot allocate memory", "memory-not-locked"),
    (0, "failed to initialize it (this is normal during memory fitting)", "harmless-error"),
    (0, "srv operator(): http client error: Failed to read connection", "model-unreachable"),
    (0, "srv operator(): http client error: Connection handling canceled", "harmless-error"),
    (0, "Illegal instruction (core dumped)", "unsupported-cpu"),
    (27, '{"finish_reason":"length","message":{"content":""}}', "thinking-used-budget"),
]  # fmt: skip
HEALTHY = """build: 9222 (3c585b3)
ggml_cuda_host_malloc: failed to allocate 18000.00 MiB of pinned memory: out of memory
~llama_context: CPU compute buffer size of 9.5 MiB, does not match expectation of 9.0 MiB
load_tensors: offloaded 41/41 layers to GPU
llama_kv_cache: size = 1360.00 MiB, K (q8_0):  680.00 MiB, V (q8_0):  680.00 MiB
slot print_timing: draft acceptance = 0.76049 (  308 accepted /   405 generated)
slot get_availabl: selected slot by LCP similarity, f_sim_best = 0.2 (> 0.1 thold), f_keep = 1.000
srv        update:  - cache state: 1 prompts, 246.007 MiB (limits: 8192.000 MiB, 4096 tokens)
{"n_restored":14906} {"cache_n":14906} {"cache_n":0}
"""
PREFIXES = [
    *("", "0.01.100.200 I ", "\x1b[31m0.00.1.2\x1b[0m W ", "[2026-06-01 10:00:00.123] [info] "),
    *("llama-server-1  | ", "Jun  1 10:00:00 box llama-server[412]: ", "[50123] "),
    "2026-06-01T10:00:00.123456Z stderr F ",
]


def logged(text):
    return read_source(text, None).logged


@pytest.mark.parametrize(("number", "lines", "code"), FATAL + TELLING)
def test_field_failures(number, lines, code):
    assert [each.code for each in logged(lines)] == [code]


@pytest.mark.parametrize(("number", "lines", "code"), FATAL)
def test_the_supervisor_names_the_same_cause(number, lines, code):
    assert diagnose(lines.splitlines(), 1).code == code
    assert logged(lines)[0].severity == "error"


@given(st.sampled_from(FATAL + TELLING), st.sampled_from(PREFIXES))
def test_colours_timestamps_and_prefixes_change_nothing(failure, prefix):
    _, lines, code = failure
    before = HEALTHY.splitlines()[:-1]
    (finding,) = logged("\n".join(prefix + line for line in before + lines.splitlines()))
    assert (finding.code, finding.line) == (code, len(before) + 1)
    assert finding.message.isprintable()


def test_a_healthy_log_has_no_findings():
    assert logged(HEALTHY) == ()


def test_a_scripts_comment_is_no_log():
    source = read_source("# else: CUDA error: out of memory\nllama-server -c 1", None)
    assert (source.logged, len(source.invocations)) == ((), 1)


def test_a_pasted_terminal_gives_its_command_and_its_log():
    source = read_source(f"$ ./llama-server -c 1 \\\n> -t 2\n{HEALTHY}it's\nKilled\n", None)
    assert [each.words for each in source.invocations] == [("-c", "1", "-t", "2")]
    assert [each.code for each in source.logged] == ["killed"]


def test_a_real_engines_log(llama_server, tiny, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-4096])
    flags = ["-m", cut, "-np", "1", "--port", "0", "--log-colors", "on"]
    log = subprocess.run([llama_server, *flags], capture_output=True, encoding="utf-8").stderr
    assert [each.code for each in logged(log)] == ["bad-model-file"]


@pytest.mark.parametrize(
    ("flags", "code", "fix"),
    [
        (["-fa", "off", "-ctv", "q8_0"], "bad-cache-type", "-fa on"),
        (["--spec-type", "draft-mtp"], "no-mtp-block", "--spec-type"),
        (["-m", "gone.gguf"], "bad-model-file", "Correct the path"),
    ],
)
def test_a_real_engines_refusals(llama_server, tiny, flags, code, fix):
    command = [llama_server, "-m", tiny, "-c", "256", "-np", "1", "--port", "0", *flags]
    command.append("--no-warmup")  # which would wait for the software GPU's shaders
    log = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60).stderr
    errors = [each for each in logged(log) if each.severity == "error"]
    assert [(each.code, fix in each.fix) for each in errors] == [(code, True)]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("srv  main: exiting due to model loading error", "engine-aborted"),
        ("Segmentation fault (core dumped)", "engine-aborted"),
        ("srv  start: couldn't bind HTTP server socket, hostname: 127.0.0.1", "port-in-use"),
    ],
)
def test_a_start_that_failed_is_never_called_sound(line, code):
    assert [(each.code, each.severity) for each in logged(HEALTHY + line)] == [(code, "error")]


def test_a_post_keeps_the_variables_of_its_script():
    post = "It's this:\n```sh\nC=8\nllama-server -c $C\n```\n```\nCUDA error: out of memory\n```"
    source = read_source(post, None)
    assert [each.words for each in source.invocations] == [("-c", "8")]
    assert [each.code for each in source.logged] == ["out-of-vram"]


def test_composes_build_key_is_no_log():
    text = "services:\n a:\n  build: .\n  command: -m a.gguf"
    assert [each.words for each in read_source(text, None).invocations] == [("-m", "a.gguf")]


WORDS = st.text("abcxyz 0189_'/", max_size=20)
FAILURES = st.builds(
    str.format,
    st.sampled_from(
        [
            *("0.01.100.200 E srv  anything: z{}", "E z{}", "[error] z{}", "ERR [ decode] {}"),
            *("error: {}", "srv  operator(): got exception: {}", "ValueError: {}"),
            "srv  operator(): got exception: last read: ls | grep {}",
            *("terminate called after throwing an instance of '{}'", "/src/ggml.c:12: z{}"),
            *(
                "Aborted (core dumped) {}",
                "Abort trap: 6 {}",
                "段错误 (核心已转储) {}",
                "Bus error",
                "#3  0x00007f10 in f{}",
            ),
            *("a.sh: line 3:  41 Aborted {}", "a.c:1: f: Assertion `{}' failed.", "Killed"),
            *("Traceback (most recent call last):", "srv  load: z{} exited with status 1"),
            "llm.service: Main process exited, code=dumped, status=11/SEGV",
            "srv  log_server_r: done request: POST /v1/messages 127.0.0.1 500",
            *("munmap_chunk(): invalid pointer", "Assertion failed: (z{}), function f"),
            *("zsh: trace trap  ./a {}", "Speicherzugriffsfehler (Speicherabzug geschrieben)"),
            "a.sh: line 1: 41 Segmentation fault ./a | grep {}",
            "fish: Job 1, './a' terminated by signal SIGKILL (Forced quit)",
        ]
    ),
    WORDS,
)
AROUND = st.lists(
    st.sampled_from(
        [
            *HEALTHY.splitlines(),
            *(lines for _, lines, _ in TELLING),
            *("", "main: server is listening on http://127.0.0.1:8080", "$ llama-server -c 512"),
        ]
    ),
    max_size=6,
)


@given(AROUND, FAILURES, AROUND, st.sampled_from(["", *PREFIXES[3:]]))
def test_a_log_with_an_error_or_an_abort_never_gets_an_all_clear(before, failure, after, prefix):
    lines = "\n".join(["build: 9222 (3c585b3)", *before, failure, *after]).split("\n")
    text = "\n".join(prefix + line for line in lines)
    done = run("doctor", "-", "--machine", rig("p2000"), text=text)
    assert (done.exit_code, "Nothing wrong" in done.stdout) == (1, False)


@given(FAILURES)
def test_a_failure_that_no_rule_knows_is_reported_with_its_line(failure):
    assert [(each.severity, each.line) for each in logged(HEALTHY + failure)] == [("error", 10)]
    assert [each.severity for each in logged(failure)] == ["error"]


@pytest.mark.parametrize(
    ("line", "severities"),
    [
        ("[1]    4120 abort      ./a", ["error"]),
        ("[1]  + 4120 segmentation fault  ./a", ["error"]),
        ("[1]+  Exit 1                  nohup ./a", ["error"]),
        ("Jun  1 10:00:00 box kernel: llama-server[412]: segfault at 0 ip 7f error 4", ["error"]),
        ("a.service: Main process exited, code=killed, status=11/SEGV", ["error"]),
        ('{"time":1,"level":"error","msg":"a"}', ["error"]),
        ("cuInit gave CUDA_ERROR_UNKNOWN", ["error"]),
        ("ggml_sycl: the backend returned an internal error", ["warning"]),
        ("ggml_compute: unsupported op, aborting", ["warning"]),
        ("[1]+  Done                    nohup ./a", []),
        ("[1]+  Exit 130                nohup ./a", []),
        ("fish: Job 1, './a' terminated by signal SIGTERM (Polite quit request)", []),
        ("a.service: Main process exited, code=killed, status=15/TERM", []),
        ("print_info: general.name = Grammar Error Corrector", []),
        ("srv load_model: loading model '/m/a fatal error in prod.gguf'", []),
    ],
)
def test_other_words_for_a_failure_and_for_none(line, severities):
    assert [each.severity for each in logged(HEALTHY + line)] == severities


@pytest.mark.parametrize(
    "said", ["Authorization: Basic horse", "GET /a?token=horse", "MODELSCOPE_API_TOKEN=horse"]
)
def test_a_quoted_line_keeps_its_key_back(said):
    (finding,) = logged(f"{HEALTHY}srv get: error: {said}")
    assert finding.message.endswith(said.replace("horse", "[hidden]"))


def test_a_known_failure_does_not_hide_a_later_one():
    text = (
        "CUDA error: out of memory\nAborted\nmain: server is listening on http://127.0.0.1:1\n"
        "srv send_error: error: the request exceeds the available context size\n"
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  at\nAborted"
    )
    found = {each.code: each for each in logged(text)}
    assert found.keys() == {"out-of-vram", "context-too-small", "engine-aborted"}
    assert found["engine-aborted"].message.endswith("'std::out_of_range' what():  at")


def test_a_lesser_failure_is_a_warning_and_a_stop_is_none():
    text = f"{HEALTHY}slot load: failed to load prompt from cache\nllm exited with code 143"
    assert [(each.code, each.severity) for each in logged(text)] == [("unknown-error", "warning")]


def test_a_clients_refused_connection_is_not_blamed_on_an_rpc_worker():
    (finding,) = logged(f"{HEALTHY}curl: (7) Failed to connect to localhost port 80 after 1 ms")
    assert finding.code == "unknown-error"


def test_a_script_that_speaks_of_errors_is_no_log():
    text = '#!/bin/sh\ndie() { printf "error: $1"; }\nllama-server -c 1 || die "failed to start"'
    for script in (text, text.partition("\n")[2]):
        assert logged(script) == ()


def test_the_supervisor_does_not_blame_a_refused_request():
    refused = 'srv operator(): got exception: {"error":{"message":"last read: failed to allocate"}}'
    assert diagnose([refused], -9).code == "killed"


@contextmanager
def logging_server(program, model, log, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", model, "-c", "256", "-t", "1", "-dev", "none", "--no-warmup", *flags]

    def chat(*messages, **more):
        body = {"messages": messages, "max_tokens": 2, **more}
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        return httpx2.post(url, json=body, trust_env=False, timeout=120)

    def answers():
        with suppress(httpx2.HTTPError):
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with (
        log.open("wb") as stream,
        subprocess.Popen([*command, "--port", str(port)], stdout=stream, stderr=stream) as process,
    ):
        try:
            eventually(answers, 120)
            yield chat
        finally:
            process.terminate()


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("flags", [(), ("-v",)])
def test_healthy_real_logs_raise_no_alarm(llama_server, further_server, tiny, tmp_path, flags):
    flags = (*flags, "-np", "1", "--reasoning-format", "none")
    for program in (llama_server, further_server):
        with logging_server(program, tiny, tmp_path / "a.log", *flags) as chat:
            chat(user("error: a\nCUDA error: out of memory\nKilled")).raise_for_status()
        found = read_source((tmp_path / "a.log").read_text("utf-8", "replace"), None).logged
        assert [each for each in found if each.severity != "info"] == []


def test_a_real_engines_refused_requests(further_server, tiny, tmp_path):
    (template := tmp_path / "strict.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('Too late') }}{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments.a }}{% endfor %}{% endfor %}",
        encoding="utf-8",
    )
    log = tmp_path / "a.log"
    with logging_server(further_server, tiny, log, "--chat-template-file", template) as chat:
        chat(user("a b " * 400))
        chat(user("a"), {"role": "system", "content": "b"})
        chat(user("a"), grammar="root ::= (")
        chat(user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]))
        chat(user(7))
    found = read_source(log.read_text("utf-8", "replace"), log).logged
    assert {each.code for each in found} == {
        *("context-too-small", "template-refused", "bad-grammar", "no-projector", "unknown-error")
    }
