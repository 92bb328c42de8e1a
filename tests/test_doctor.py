"""`tightfit doctor` on scripts."""

import json
import shlex

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from support.command import tightfit
from support.doctor import EXAMPLES, plan_of, report, rig, run, said
from tightfit.cli import tightfit as command
from tightfit.doctor.environment import find_environment
from tightfit.doctor.examine import judge, read_source
from tightfit.doctor.scripts.forms import read_script
from tightfit.engine.known_flags import SPELLINGS
from tightfit.errors import TightfitError
from tightfit.model.model import load_model
from tightfit.report.scripts import WRITERS, typed_line
from tightfit.units import GiB

SCRIPTS = EXAMPLES / "scripts"
SECRET = "correct-horse-battery"


def test_the_gtx_1060s_six_corrections(hollow_35b):
    found = report(SCRIPTS / "gtx1060.bat", "gtx1060", hollow_35b)
    messages = said(found)
    assert "turns the prompt cache off" in messages["kv-not-on-disk"]
    assert "1.07 GiB at q4_0, as only 10 of the 40 layers" in messages["kv-not-on-disk"]
    assert "100,096" in messages["context-split"]
    assert "262,144" in messages["needless-rope-scale"]
    assert "page file" in messages["swap-as-tier"]
    assert "--no-mmap" in messages["removed-flag"]
    assert "--n-cpu-moe 37" in messages["vram-unused"]
    assert (found["settings"]["context"], found["settings"]["slots"]) == (100_096, 2)

    planned = plan_of(found, "gtx1060")
    kept = {"context": 200_192, "slots": 1, "rope_scale": None, "temperature": 0.3, "threads": 6}
    assert planned["fits"]
    assert planned["settings"].items() >= kept.items()
    assert planned["settings"]["cpu_moe_layers"] < 40


@pytest.mark.parametrize(
    ("script", "machine", "without_model", "with_model"),
    [
        ("p2000-spill.sh", "p2000", {"too-many-threads"}, {"vram-overflow"}),
        ("mixed-cache.ps1", "gtx1060", {"mixed-kv-types", "open-to-network"}, {"vram-unused"}),
        ("preset.ini", "gtx1060", {"ram-overflow"}, set()),
    ],
)
def test_the_other_field_scripts(hollow_35b, script, machine, without_model, with_model):
    found = report(SCRIPTS / script, machine)
    assert set(said(found)) == without_model
    assert "--model" in said(found, "info")["model-not-found"]
    found = report(SCRIPTS / script, machine, hollow_35b)
    assert set(said(found)) == without_model | with_model
    assert plan_of(found, machine)["fits"]


@pytest.mark.parametrize(
    "flags",
    [
        "-ngl 999 --n-cpu-moe 36 -t 8 -ctk q8_0 -ctv q8_0 -c 65536",  # the P2000's owner's choice
        "-c 32768 -np 1 --jinja --host 0.0.0.0 --api-key k --metrics",
    ],
)
def test_a_sound_script_gets_no_warning(hollow_35b, flags):
    assert said(report(f"llama-server -m x.gguf {flags}", model=hollow_35b)) == {}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize(
    ("model", "machine", "flags"),
    [
        ("hollow_35b", "gtx1060", "--context 100k --temp 0.3 --no-op-offload"),
        ("hollow_27b", "rtx5080", r"--context 9k -np 3 -kvu -ot 'blk\.(1|2)\.ffn=CPU'"),
        ("tiny_mtp", "laptop8g", "--context 300k -np 2 -ctk q8_0"),
    ],
)
@pytest.mark.slow
def test_what_plan_emits_reads_back(request, tmp_path, form, model, machine, flags):
    plan = ("plan", request.getfixturevalue(model), "--machine", rig(machine), *shlex.split(flags))
    (script := tmp_path / "start").write_bytes(run(*plan, "--emit", form).stdout_bytes)
    # A plain llama-server has only its own kernels, and no side slot.
    planned = json.loads(run(*plan, "--no-kernels", "--no-side-slot", "--json").stdout)
    found = report(script, machine)
    assert found["settings"] == planned["settings"]
    assert set(said(found)) <= {"context-split"}
    for ours, theirs in zip(found["commands"][0]["gpus"], planned["gpus"], strict=True):
        assert ours | {"capacity": 0} == theirs | {"capacity": 0}


def test_llama_cpps_defaults_and_its_own_fit(hollow_35b):
    found = report("llama-server -m x.gguf", model=hollow_35b)
    expected = {"slots": 4, "kv_unified": True, "context": 4096, "prompt_cache": 8 * GiB}
    assert found["settings"].items() >= expected.items()
    assert 30 < found["settings"]["cpu_moe_layers"] < 40
    assert set(said(found)) == {"context-cut"}
    unfitted = report("llama-server -m x.gguf --fit off", model=hollow_35b)
    assert (unfitted["settings"]["context"], list(said(unfitted))) == (262_144, ["vram-overflow"])


def test_spellings_variables_and_repeats():
    found = report(
        "export LLAMA_ARG_THREADS=3 LLAMA_ARG_UBATCH=64 LLAMA_ARG_NO_REPACK=1 LLAMA_ARG_CTXSIZE=1\n"
        "llama-server --ctx_size=1024 -ub 1 -ub 128 -ot a=CPU -ot b=CPU -fa \u2013top-k 7 --tmep 1"
    )
    expected = {"context": 1024, "threads": 3, "ubatch": 128, "repack": False, "top_k": 7}
    expected |= {"flash_attention": "on", "tensor_overrides": [["a", "CPU"], ["b", "CPU"]]}
    assert found["settings"].items() >= expected.items()
    fixes = [each["fix"] for each in found["findings"] if each["code"] == "unknown-flag"]
    assert fixes == ["Did you mean LLAMA_ARG_CTX_SIZE?", "Did you mean --temp?"]
    assert set(said(found)) == {"unknown-flag", "flag-syntax"}
    assert "repeated-flag" in said(found, "info")


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("-c 32k", "bad-value", "as 32 tokens"),
        ("--CTX-SIZE 1", "unknown-flag", "--ctx-size?"),
        ("-ctk q3", "bad-value", "q8_0"),
        ("-t --jinja", "bad-value", "no value"),
        ("-ot '(.*)*x=CPU'", "bad-value", "hours"),
        ("-m my model.gguf", "stray-argument", "after -m"),
        ("--draft-max 3", "removed-flag", "--spec-draft-n-max"),
        ("-c 1024 \\ \n -t 1", "broken-continuation", "line 1"),
        ("-c 400000 -np 1 -cmoe", "context-capped", "262,144"),
        ("-c 8192 --spec-type draft-mtp", "no-mtp-block", "MTP"),
        ("-t $(nproc)", "unresolved-value", "$(...)"),
    ],
)
def test_mistakes(hollow_35b, flags, code, words):
    found = report(f"llama-server {flags}", model=hollow_35b)
    assert words in said(found, "error", "warning", "info")[code]


@pytest.mark.parametrize(
    ("number", "flags", "model", "machine", "code", "words"),
    [
        (1, "-c 131072 -ngl 60 -np 1", "hollow_27b", "p2000", "vram-overflow", "KV cache"),
        (2, "-ngl 99 -c 8192", "hollow_35b", "p2000", "vram-overflow", "no weights beside -ngl 99"),
        (2, "-ngl 99", "hollow_35b", "p2000", "context-cut", "4,096"),
        (3, "-c 65536 -ctk q8_0 -ctv q8_0 -ncmoe 37", "hollow_35b", "p2000", "vram-tight", "long"),
        (
            4,
            "-ngl 99 -c 65536 --spec-type draft-mtp",
            "hollow_27b",
            "rtx5080",
            "vram-overflow",
            "drafts",
        ),
        (7, "-c 8192 --spec-type draft-mtp", "hollow_27b", "rtx5080", "default-slots", "4 slots"),
        (8, "-ncmoe 24 -c 8192", "hollow_35b", "p2000", "vram-overflow", "ten times slower"),
        (9, "-ctk q8_0 -ctv q4_0", None, "p2000", "mixed-kv-types", "on the CPU"),
        (9, "-ctk q5_1 -ctv q5_1", None, "p2000", "mixed-kv-types", "q5_1"),
        (10, "--spec-type draft-mtp -cmoe", None, "p2000", "drafts-may-slow", "tune"),
        (14, "--slot-save-path x", "hollow_35b", "p2000", "slot-save-unreliable", "checkpoints"),
        (15, "--slot-save-path x --mmproj y", None, "p2000", "slot-save-unreliable", "picture"),
        (16, "-c 8192", "tiny", "laptop8g", "ram-overflow", "killed"),
        (17, "-c 8192 -cmoe -lm none", "hollow_35b", "rtx5080", "ram-overflow", ".wslconfig"),
        (17, "-c 8192 -cmoe -lm none", "hollow_35b", "rtx5080", "swap-as-tier", "second copy"),
        (18, "-m /mnt/c/x.gguf", None, "rtx5080", "slow-model-path", "Linux file system"),
        (21, "-fa off -ctv q8_0", None, "p2000", "bad-cache-type", "flash attention"),
        (25, "-m x-00002-of-00003.gguf", None, "p2000", "bad-model-file", "00001-of-00003"),
        (27, "-n 768", "tiny", "p2000", "thinking-used-budget", "768"),
    ],
)
def test_field_failures_that_show_in_flags(request, number, flags, model, machine, code, words):
    found = report(f"llama-server {flags}", machine, model and request.getfixturevalue(model))
    assert words in said(found, "error", "warning", "info")[code]


def test_a_projector_is_counted_and_vulkan_loses_its_fused_kernel(hollow_35b, tmp_path):
    """Field failures 6 and 11."""
    models.projector(tmp_path / "eyes.gguf", 2048)
    script, flags = tmp_path / "start.sh", "-c 65536 -ctk q8_0 -ctv q8_0 -ncmoe 36"
    script.write_text(f"llama-server {flags} --mmproj eyes.gguf", encoding="utf-8")
    assert "vision 51" in said(report(script, model=hollow_35b))["vram-overflow"]
    (radeon := tmp_path / "radeon.toml").write_text(
        'os = "linux"\nram = "32G"\ncores = 8\n[[gpu]]\nname = "Radeon RX 6800"\nvram = "16G"',
        encoding="utf-8",
    )
    done = run("doctor", "-", "-m", hollow_35b, "--machine", radeon, text="llama-server -ngl 20")
    assert "fused-kernel-off" in done.stdout


def test_a_truncated_model_is_a_finding(tiny, tmp_path):
    """Field failure 26."""
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-4096])
    (script := tmp_path / "a.bat").write_text("llama-server -m %~dp0cut.gguf", encoding="utf-8")
    assert "cut.gguf" in said(report(script))["bad-model-file"]


@pytest.mark.parametrize(
    ("options", "codes", "listen"),
    [
        ("--gpus all -p 9000:8080", {"open-to-network"}, "--port 9000"),
        ("--gpus all -dp 9000:8080", {"open-to-network"}, "--port 9000"),
        ("--gpus all -p9000:8080 -eLLAMA_API_KEY=k", set(), "--port 9000 --api-key KEY"),
        ("--gpus all -p 127.0.0.1:9000:8080", set(), "--host 127.0.0.1 --port 9000"),
        ("--gpus all -p 8080:8080 -e LLAMA_API_KEY", set(), "--port 8080 --api-key KEY"),
        ("", {"gpu-not-used"}, "--context 2048"),
    ],
)
def test_docker(tiny, options, codes, listen):
    found = report(
        f"docker run -v '{tiny.parent}:/m:ro' -e LLAMA_ARG_CTX_SIZE=2048 {options} "
        "ghcr.io/ggml-org/llama.cpp:server-cuda -m /m/tiny.gguf"
    )
    assert (set(said(found)), found["commands"][0]["model"]) == (codes, str(tiny))
    assert found["command"].endswith(listen)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--alias \u201cmy model\u201d -c 2048", "flag-syntax"),
        ('--alias "my model \\\n -c 2048\necho done', "flag-syntax"),
        ("\\ --alias 'my model' \\ -c 2048", "broken-continuation"),
    ],
)
def test_damage_from_pasting_is_named_and_mended(flags, code):
    found = report(f"llama-server -m a.gguf {flags}")
    assert list(said(found)) == [code]
    assert found["command"] == "tightfit serve a.gguf --context 2048 --alias 'my model'"


def test_composes_long_forms(tiny):
    service = {
        "image": "ghcr.io/ggml-org/llama.cpp:server",
        "entrypoint": ["/app/llama-server", "-c", "2048"],
        "command": f"-m /m/{tiny.name}",
        "ports": [{"target": 8080, "published": 9000}],
        "volumes": [{"type": "bind", "source": str(tiny.parent), "target": "/m"}],
    }
    found = report(f"services:\n a: {json.dumps(service)}")
    assert (set(said(found)), found["commands"][0]["model"]) == ({"open-to-network"}, str(tiny))
    assert found["command"].endswith("--context 2048 --port 9000")


def test_a_prompt_may_mention_flags():
    assert said(report("llama-cli -m a.gguf -p 'What does --ctx-size do?'")) == {}


def test_the_hubs_file_is_kept():
    found = report("llama-server -hf org/repo -hff a-Q8_0.gguf")
    assert found["command"] == "tightfit serve org/repo:a-Q8_0.gguf"


def test_cpu_moe_covers_every_layer_and_nkvo_moves_the_cache(hollow_35b):
    def tiers(flags):
        script = f"llama-server -m a.gguf -c 65536 -np 1 -ngl 99 -cmoe {flags}"
        (found,) = report(script, "gtx1060", hollow_35b)["commands"]
        return found["gpus"][0], found["ram"]

    gpu, ram = tiers("")
    assert tiers("-ncmoe 20") == (gpu, ram)
    assert (gpu["kv"], ram["kv"]) == (1280 * 2**20, 0)
    assert [tier["kv"] for tier in tiers("-nkvo")] == [0, 1280 * 2**20]


def test_several_commands_are_each_reported():
    found = report("[*]\nc = 1024\n[a]\nthreads = 99\n[b]\nc = 2048\nrepack = false\n")
    first, second = found["commands"]
    assert [(x["name"], x["settings"]["context"]) for x in (first, second)] == [
        ("a", 1024),
        ("b", 2048),
    ]
    assert (set(said(first)), set(said(second))) == ({"too-many-threads"}, set())
    assert (found["settings"], second["settings"]["repack"]) == (first["settings"], False)


@pytest.mark.parametrize(
    "script",
    [
        "llama-server --api-key KEY! --alias KEY!",
        "llama-server --api-key=KEY! -hft KEY!",
        "llama-server --apikey KEY! --api-keyKEY! '--api-key KEY!'",
        "llama-server --api-key one KEY!",
        "llama-server -t --api_key=KEY!",
        "llama-server -c '1 --api-key KEY!'",
        "llama-server -m 'a.gguf --api-key KEY!'",
        'llama-server --alias "a \\\n --api-key KEY!\necho done',
        'ninfer-serve a.ninfer --model-id "a --api-key KEY!',
        "export LLAMA_API_KEY=KEY! LLAMA_ARG_API_KEY=KEY!\nllama-server -t $(cat KEY!)",
        "llama-server -c 1\n--api-key KEY!",
        "[a]\napi-key = KEY!\napikey = KEY!",
        "[a]\nc = 1\napi-key KEY!",
        'models:\n a: {cmd: "llama-server --api-key KEY!',
        "error: invalid argument: --api-key=KEY!",
        "error: invalid argument: KEY!",
        "Authorization: Bearer KEY!\nerror loading model: /KEY!/x.gguf",
    ],
)
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_key_is_echoed(script, form):
    try:
        text = script.replace("KEY!", SECRET)
        printed = run("doctor", "-", "--machine", rig("p2000"), *form, text=text).output
    except TightfitError as error:
        printed = str(error)
    assert printed
    assert SECRET not in printed


def test_no_control_character_reaches_the_terminal():
    script = 'models:\n "a\\e]0;x\\a":\n  cmd: llama-server -m \x1b[2J\x9bx.gguf -a "\x08\u202e"'
    arguments = ["doctor", "-", "--machine", str(rig("p2000"))]
    printed = CliRunner().invoke(command, arguments, script).stdout
    assert "x.gguf is not here" in printed
    assert printed.replace("\n", "").isprintable()


@given(st.text(" a模\\'\"$`^&|<>()!#;,@", min_size=1, max_size=9))
def test_the_suggested_command_is_quoted_for_each_shell(value):
    for shell, ending in (("sh", ".sh"), ("powershell", ".ps1"), ("cmd", ".bat")):
        if shell != "cmd" or '"' not in value:  # no name on Windows holds one
            line = typed_line(["llama-server", "-a", value, "-t"], shell)
            assert read_script(line, ending)[0].words == ("-a", value, "-t")
    assert typed_line(["%PATH%"], "cmd") == '""^%"PATH"^%""'


VALUES = st.sampled_from(
    ["0", "1", "-1", "3", "999999", "0.5", "on", "q8_0", "yarn", "a=CUDA1", ""]
)
FLAGS = [
    flag
    for flag, known in SPELLINGS.items()
    if known.setting or flag in ("-c", "-cmoe", "-fitt", "-fitc", "-sm", "-mg", "--port", "--host")
]


@settings(max_examples=120)
@given(st.lists(st.tuples(st.sampled_from(FLAGS), VALUES), max_size=6))
def test_any_flags_are_judged_and_what_is_left_out_was_given(tiny_mtp, pairs):
    words = [word for flag, value in pairs for word in (flag, value)[: 1 + SPELLINGS[flag].values]]
    source = read_source(f"llama-server {shlex.join(words)}", None)
    environment = find_environment(rig("p2000"), None)
    verdict = judge(source.invocations[0], source.folder, environment, load_model(tiny_mtp))
    assert verdict.case.outcome.budget.ram.used > 0
    assert all(each.setting.split()[0] in words for each in verdict.rewrite.left_out)


def test_the_real_command_reads_a_pipe_and_refuses_other_files(tmp_path):
    done = tightfit("doctor", "--machine", rig("p2000"), input="llama-server --mlock")
    assert (done.returncode, "removed-flag" in done.stdout) == (1, True)
    (notes := tmp_path / "notes.txt").write_text("Buy milk.", encoding="utf-8")
    done = tightfit("doctor", notes)
    assert (done.returncode, "holds no command" in done.stderr) == (2, True)


def test_a_named_build_is_asked_for_its_flags(llama_server):
    script = "llama-server --mlock --load-mode none"
    found = json.loads(run("doctor", "-", "--engine", llama_server, "--json", text=script).stdout)
    assert list(said(found)) == ["engine-too-old"]
