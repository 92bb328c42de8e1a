"""Scripts and logs that were misjudged, and their kinds. Each is our rewrite of a public one."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support.command import serving
from support.doctor import report, rig, run, said
from tightfit.cli.importing import script_entries
from tightfit.cli.serve import serve
from tightfit.errors import BadInput
from tightfit.units import GiB

CASES = Path(__file__).parent / "data/cases"


def codes(found):
    return [each["code"] for each in found["findings"]]


def contexts(found):
    return {each["name"]: each["settings"]["context"] for each in found["commands"]}


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("device-lost.log", "device-lost", "amdgpu.lockup_timeout"),
        ("context-too-small.log", "context-too-small", "sent 9,140 tokens to a context of 2,048"),
        ("template-exception.log", "template-refused", "System message must be at the beginning"),
    ],
)
def test_logs(name, code, words):
    found = report(CASES / name)
    assert codes(found) == [code]
    assert words in said(found, "error")[code]


def test_a_menu_has_an_entry_for_each_choice():
    found = report(CASES / "menu.bat")
    assert contexts(found) == {"1": 131_072, "2": 8192, "3": 32_768}
    assert [each["settings"]["cpu_moe_layers"] for each in found["commands"]] == [0, 0, 26]
    assert said(found) == {}
    with pytest.raises(BadInput, match=r"--entry one of: 1, 2, 3\."):
        run("serve", "--from", CASES / "menu.bat")


def test_a_resolved_path_is_found_and_served(tiny, tmp_path):
    script = Path(shutil.copy(CASES / "resolve-path.ps1", tmp_path))
    (tmp_path / "weights").mkdir()
    model = shutil.copy(tiny, tmp_path / "weights/demo.gguf")
    found = report(script)
    assert (said(found, "error"), Path(found["commands"][0]["model"])) == ({}, model)
    with serving("--from", script, "--context", "512", "-t", "1") as server:
        assert server.http.get("/v1/models").json()["data"][0]["id"].startswith("demo")


def test_flags_that_are_off_are_no_error_and_the_cap_counts(hollow_35b):
    found = report(CASES / "conditional-flags.sh", "rtx3060ti-4790k", hollow_35b)
    assert said(found, "error") == {}
    notes = [each["message"] for each in found["findings"] if each["code"] == "conditional-flag"]
    for flag in ("--mlock", "--checkpoint-every-n-tokens"):
        assert sum(f"{flag} was removed" in note for note in notes) == 1
    assert found["commands"][0]["ram"]["capacity"] == 12 * GiB
    assert "12.00 GiB available under the memory cap" in said(found)["ram-overflow"]
    assert "--ram 12288M" in found["command"]


def test_a_forks_flags_get_one_note(hollow_27b):
    found = report(CASES / "fork.sh", "rtx5080")
    assert codes(found) == ["fork-flags", "model-not-found"]
    assert (found["settings"]["kv_k"], found["settings"]["kv_v"]) == ("q8_0", "q6_0")
    note = said(found, "info")["fork-flags"]
    assert all(each in note for each in ("ik_llama.cpp's", "-sas", "--ctx-checkpoints-interval"))
    assert "q5_1" not in found["command"]
    assert "fork-flags" in codes(report(CASES / "fork.sh", "rtx5080", hollow_27b))


def test_a_likely_spill_is_the_first_warning(hollow_35b):
    found = report(CASES / "spill-3060ti.bat", "rtx3060ti-4790k", hollow_35b)
    assert list(said(found, "warning")) == ["vram-tight", "too-many-threads"]
    assert "-ncmoe" not in found["command"]


@pytest.mark.parametrize(("context", "in_ram"), [(98_304, 31), (163_840, 33), (32_768, 30)])
def test_what_ran_at_full_speed_on_that_card_gets_no_such_warning(hollow_35b, context, in_ram):
    script = (CASES / "spill-3060ti.bat").read_text("utf-8")
    script = script.replace("98304", str(context)).replace("moe 30", f"moe {in_ram}")
    assert list(said(report(script, "rtx3060ti-4790k", hollow_35b))) == ["too-many-threads"]


MENUS = {
    "case": 'read -p "Which? " n\ncase $n in\n1|a) C=1024;;\n2) C=2048;;\n*) exit 1;;\nesac\n'
    "llama-server -c $C",
    "elif": 'read n\nif [ "$n" = 1 ]; then C=1024; elif [[ $n == 2 ]]; then C=2048; fi\n'
    'llama-server -c "$C"',
    "argument": 'go() { llama-server -c "$1"; }\ncase "$1" in 1) go 1024;; 2) go 2048;;\n'
    "stop) pkill llama-server;; esac",
    "select": "select n in 1 2; do break; done\nllama-server -c $((n * 1024))",
    "goto": "@echo off\n:top\nset /p n=?\nif %n%==1 goto a\nif %n%==2 goto b\ngoto top\n"
    ":a\nset C=1024\ngoto run\n:b\nset C=2048\n:run\nllama-server -c %C%\ngoto top",
    "label": "@echo off\nset /p n=?\ngoto m%n%\n:m1\nllama-server -c 1024\nexit\n"
    ":m2\nllama-server -c 2048",
    "choice": "@echo off\nchoice /c AB\nset C=1024\nif errorlevel 2 set C=2048\n"
    "llama-server -c %C%",
    "switch": "$n = Read-Host 'Which'\nswitch ($n) {\n '1' { $c = 1024 }\n 2 { $c = 2KB }\n"
    " default { exit }\n}\n& llama-server -c $c",
    "helpers": "param($Action, $Size)\nfunction Env($n, $d) {\n"
    " $v = [Environment]::GetEnvironmentVariable($n)\n if (-not $v) { $d } else { $v } }\n"
    "$all = @{ 1 = Env 'ONE' 1024; 2 = Env 'TWO' 2048 }\n"
    "function Check($s) { if ($s -notin '1', '2') { throw 'no' } }\n"
    "function Go($s) { Check $s; if (Get-Process x) { return }; llama-server -c $all[$s] }\n"
    "if ($Action -eq 'start') { if (-not $Size) { throw 'which?' }; Go $Size }",
    "table": "param($Size = '1')\n$all = @{ 1 = @{ C = 1024 }; '2' = @{ C = 2048 } }\n"
    "$o = $all[$Size]\n& llama-server -c $o.C",
}


@pytest.mark.parametrize("form", MENUS)
def test_menus_of_every_shell(form):
    found = report(MENUS[form])
    assert (contexts(found), said(found)) == ({"1": 1024, "2": 2048}, {})


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        ('[ "${LOCK:-0}" = 1 ] && A=--mlock\nllama-server ${A:-}', "info"),
        ("[[ $LOCK == 1 || $LOCK == yes ]] && A=--mlock\nllama-server ${A:-}", "info"),
        ('[ "${LOCK:-1}" = 1 ] && A=--mlock\nllama-server ${A:-}', "error"),
        ("LOCK=0\nif [ $LOCK = 1 ]; then A=--mlock; fi\nllama-server ${A:-}", None),
        ("if llama-server --help | grep -q mlock; then A=--mlock; fi\nllama-server $A", "warning"),
        ('@echo off\nset A=\nif "%1"=="lock" set A=--mlock\nllama-server %A%', "info"),
        ("@echo off\nset A=\nif exist big.gguf set A=--mlock\nllama-server %A%", "warning"),
        ("param([switch]$L)\n$a = @()\nif ($L) { $a += '--mlock' }\n& llama-server @a", "info"),
        ("$a = @()\nif (Test-Path x) { $a += '--mlock' }\n& llama-server @a", "warning"),
        ('[ -z "$1" ] && exit 1\npgrep x && exit\nA=--mlock\nllama-server $A', "error"),
    ],
)
def test_a_flag_under_a_condition(script, severity):
    findings = report(script)["findings"]
    about_it = [each["severity"] for each in findings if "--mlock" in each["message"]]
    assert about_it == ([severity] if severity else [])


@pytest.mark.parametrize(
    "script",
    [
        "llama-server -c $((A << 2)) -t ${#X} --port $P x$Y -ngl$N $FLAG 7 -b $(a b | c)",
        "for m in *.gguf; do llama-server -m $m -c ${SIZES[$i]}; done",
        "@echo off\nfor /f %%n in ('count') do set T=%%n\nset /a C=\"T<<2\"\n"
        "llama-server -t %T% -c %C% -b %RANDOM:~0,2%",
        "$t = (Get-CimInstance Win32_Processor | Measure-Object Cores -Sum).Sum - 1\n"
        "$c = [math]::Floor($t / 2)\n$m = Get-ChildItem *.gguf | Select-Object -First 1\n"
        "& llama-server -t $t -c $c -m $m.FullName -b ($x -replace 'a', 'b')",
    ],
)
def test_what_only_running_would_tell_is_no_error(script):
    found = report(script)
    assert (said(found), "unresolved-value" in codes(found)) == ({}, True)


@pytest.mark.parametrize(
    "script",
    [
        "sudo systemd-run --property=MemoryHigh=8G -p MemoryMax=9G llama-server -c 512",
        "systemd-run --user -p MemoryMax=8G bash -c 'llama-server -c 512'",
        "[Service]\nExecStart=/opt/llama-server -c 512\nMemoryMax=8G",
        "docker run -m 8g ghcr.io/ggml-org/llama.cpp:server -m a.gguf -c 512",
        "services:\n a:\n  image: llama.cpp\n  command: -c 512\n  mem_limit: 8g",
        "services:\n a:\n  image: llama.cpp\n  deploy: {resources: {limits: {memory: 8192M}}}",
        "systemd-run -p MemoryMax=8G tightfit serve a.gguf",
    ],
)
def test_memory_caps(tiny, script):
    assert 7 * GiB < report(script, model=tiny)["commands"][0]["ram"]["capacity"] <= 8 * GiB


def test_a_fork_is_told_by_its_flags_or_its_path_and_has_its_own_defaults():
    for script in (
        "llama-server -fa -fmoe -mla 3 --no-mmap",
        "ik_llama/llama-server --new 1 --fit",
    ):
        found = report(script)
        assert (codes(found), found["settings"]["slots"]) == (["fork-flags", "model-not-found"], 1)
    assert list(said(report("llama-server --new 1"))) == ["unknown-flag"]


def test_llama_bench(hollow_35b):
    line = "llama-bench -m a.gguf -ngl 99 -ncmoe 30-38+8 -fa 1 -mmp 1 -p 512,2048 -d 0,8192 -r 2"
    found = report(line, model=hollow_35b)
    assert contexts(found) == {"-ncmoe 30": 10_240, "-ncmoe 38": 10_240}
    assert [set(said(each, "error")) for each in found["commands"]] == [{"vram-overflow"}, set()]
    _, *words = found["commands"][1]["command"].split()
    assert (words[0], found["settings"]["prompt_cache"]) == ("bench", 0)
    assert said(report(found["commands"][1]["command"]), "error") == {}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("tightfit serve a.gguf --context 64k --api-key correct-horse", set()),
        ('uv run tightfit run "$M" --ram $(free) --context 8k', set()),
        ("tightfit bench a.gguf -t 1,2 -p 64 -n 0 -d 0,4k --repack 0,1", set()),
        ("tightfit tune --fresh $M --context 4k", set()),
        ("tightfit run -m $M --context=$C", set()),
        ("tightfit serve a.gguf --lora-scaled $L 0.5 -md gone.gguf --mmproj gone.gguf", set()),
        ("tightfit run a.gguf --lora gone.gguf --chat-template-file gone.jinja", set()),
        ("tightfit serve a.gguf --host 0.0.0.0", {"open-to-network"}),
        ("tightfit serve a.gguf --host 0.0.0.0 --api-key-file /gone", set()),
        ('tightfit serve a.gguf --host 0.0.0.0 --api-key "$KEY"', set()),
        ("tightfit serve a.gguf --host 0.0.0.0 --api-key 'my correct-horse'", set()),
        ("TIGHTFIT_API_KEY=correct-horse tightfit serve a.gguf --host 0.0.0.0", set()),
        ("export TIGHTFIT_API_KEY=correct-horse\ntightfit serve a.gguf --host 0.0.0.0", set()),
        ("tightfit serve a.gguf --contxt 64k", {"bad-value"}),
        ("python -m tightfit serve a.gguf --context 64k --ram 1G --vram 0", {"does-not-fit"}),
        (
            "tightfit serve a.gguf -t 64 \\ \n --context 8k",
            {"too-many-threads", "broken-continuation"},
        ),
    ],
)
def test_tightfits_own_commands(hollow_35b, script, expected):
    found = report(script, model=hollow_35b)
    assert (set(said(found)), found["commands"][0]["program"]) == (expected, "tightfit")
    assert "correct-horse" not in json.dumps(found)


def test_an_own_commands_switch_survives_an_unknown_word_after_it(tiny):
    found = report('tightfit run a.gguf --no-kernels "$QUESTION"', model=tiny)
    assert found["settings"]["kernels"] is False


def test_an_own_commands_flag_under_a_condition_is_no_error():
    found = report('[ -f a ] && X=--contxt\n[ -n "$B" ] && Y=--ramm\ntightfit run a.gguf $X $Y')
    assert (said(found, "error"), list(said(found))) == ({}, ["bad-value"])


def test_an_own_commands_files_are_found_beside_the_script(tiny, tmp_path):
    shutil.copy(tiny, tmp_path / "a.gguf")
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}", encoding="utf-8")
    line = "tightfit serve a.gguf -md a.gguf --chat-template-file t.jinja --context 1k"
    (script := tmp_path / "a.sh").write_text(line, encoding="utf-8")
    found = report(script)
    (command,) = found["commands"]
    assert codes(found) == []
    assert sum(tier["draft"] for tier in (*command["gpus"], command["ram"])) > 0


def test_reading_an_own_command_neither_uses_nor_prints_its_keys(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "mine")
    script = "tightfit run -m a.gguf -mu https://me:horse@localhost/b.gguf -hft horse"
    done = run("doctor", "-", "--machine", rig("p2000"), text=script)
    assert ("horse" in done.output, os.environ["HF_TOKEN"]) == (False, "mine")


def test_an_empty_range_does_not_hide_a_llama_bench_line():
    assert list(said(report("llama-bench -m a.gguf -ngl 10-5"))) == ["bad-value"]


def test_a_whole_number_may_have_a_point():
    found = report("llama-server --top-k 40.0")
    assert (said(found), found["settings"]["top_k"]) == ({}, 40)


def test_a_script_without_a_command_is_not_taken_for_a_log(tmp_path):
    (script := tmp_path / "a.ps1").write_text('throw "Oh. Error: $_"', encoding="utf-8")
    with pytest.raises(BadInput, match="holds no command"):
        report(script)


def test_guards_that_end_a_script_are_passed():
    guards = '[ $# -lt 1 ] && exit\npgrep x && exit\nif [ -z "$2" ]; then exit; fi\n'
    found = report(f"{guards}C=1024\n[ 1 = 2 ] && C=2048\nllama-server -c $C")
    assert contexts(found) == {None: 1024}


def test_serve_takes_a_menus_entry_or_its_default(tiny, tmp_path):
    (script := tmp_path / "a.sh").write_text(
        "case ${1:-small} in large) C=1024;; small) C=512;; esac\n"
        f"systemd-run -p MemoryMax=4G llama-server -m '{tiny}' -c $C",
        encoding="utf-8",
    )
    typed = serve.make_context("serve", []).params | {"model": None}
    for entry, context in ((None, 512), ("large", 1024)):
        (found,) = script_entries(str(script), entry, typed, False)[1]
        assert (found.values["context"], found.values["ram"]) == (context, 4 * GiB)


def test_a_script_with_endless_ways_says_so():
    script = "".join(f'[ -n "$V{n}" ] && A="$A --seed {n}"\n' for n in range(40))
    done = run("doctor", "-", "--machine", rig("p2000"), text=f"A=\n{script}llama-server $A")
    assert "than the doctor follows" in done.stdout
