"""`tightfit serve --from`."""

import shutil
import sys

import pytest

from support import models
from support.command import serving, tightfit
from support.doctor import plan_of, report, run, said
from support.ninfer import REPORTED, FakeNinfer, without_cards, write_model
from tightfit.cli.importing import script_entries
from tightfit.cli.lineup import Flags
from tightfit.cli.options import Request
from tightfit.cli.serve import serve
from tightfit.errors import BadInput


def imported(tmp_path, script, *typed, entry=None):
    (path := tmp_path / "start").write_text(script, encoding="utf-8")
    values = serve.make_context("serve", list(map(str, typed))).params
    values["model"] = next(iter(values["models"]), None)
    listen, (only,) = script_entries(str(path), entry, values, values["allow_anyone"])
    return values | listen | only.values


def test_it_serves_the_scripts_model_less_the_harmful_settings(tiny, tmp_path, fresh_home):
    (script := tmp_path / "start.bat").write_text(
        f'set M={tiny}\nllama-server.exe -m "%M%" -c 4096 -np 2 --rope-scale 2.5 --no-mmap ^\n'
        ' --temp 0.25 --top-k 7 --alias "my model" --api-key correct-horse --timeout 5\n',
        encoding="gbk",
    )
    with serving("--from", script, "--top-k", "9", "--engine", "embedded") as server:
        assert server.http.get("/props").status_code == 401
        server.http.headers["x-api-key"] = "correct-horse"
        props = server.http.get("/props").json()
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "my model"
    defaults = props["default_generation_settings"]
    assert (props["total_slots"], defaults["n_ctx"]) == (1, 4096)
    assert (defaults["params"]["temperature"], defaults["params"]["top_k"]) == (0.25, 9)
    for left_out in ("-np 2 (context-split)", "--rope-scale 2.5", "--no-mmap", "--timeout"):
        assert f"Left out {left_out}" in server.printed
    assert "correct-horse" not in server.printed


def test_a_draft_file_that_is_left_out_takes_its_drafts_along(tiny, tmp_path, capsys):
    script = f'llama-server -m "{tiny}" -md elsewhere.gguf --spec-type draft-mtp -c 1024'
    assert imported(tmp_path, script)["spec_type"] is None
    assert "elsewhere.gguf is not here" in capsys.readouterr().err


def test_a_scripts_draft_and_loras_are_found_from_its_folder(narrow, dense, tmp_path):
    (tmp_path / "x").mkdir()
    draft = shutil.copy(dense, tmp_path / "x" / "small.gguf")
    a, b, c = (models.lora(tmp_path / "x" / f"{name}.gguf", narrow) for name in "abc")
    script = (
        f'llama-server -m "{narrow}" --lora-scaled x/a.gguf 0.5 --lora x/b.gguf -c 1024 -nkvo '
        "--lora-scaled x/c.gguf:2 -md x/small.gguf --draft-max 8 -ctkd q8_0 --swa-full -dev CUDA0"
    )
    pinned = Request.of(imported(tmp_path, script)).goal.pinned
    assert pinned == {
        "adapters": ((str(a), 0.5), (str(b), 1.0), (str(c), 2.0)),
        **{"draft_model": str(draft), "draft_tokens": 8, "draft_kv_k": "q8_0"},
        **{"context": 1024, "kv_offload": False, "swa_full": True},  # there is no CUDA0 here
    }
    found = report(tmp_path / "start")
    plan = plan_of(found, "p2000")
    assert plan["settings"]["adapters"] == [[str(a), 0.5], [str(b), 1.0], [str(c), 2.0]]
    assert plan["gpus"][0]["draft"] > 0 < plan["gpus"][0]["adapters"]
    assert set(said(found)) == {"removed-flag"}


def test_a_scripts_draft_on_a_hub_is_kept_and_one_that_does_not_suit_is_named(narrow, tiny):
    found = report(f'llama-server -m "{narrow}" -hfd org/small:Q8_0 --spec-draft-n-max 8')
    assert "-md org/small:Q8_0" in found["command"]
    found = report(f'llama-server -m "{narrow}" -md "{tiny}" --spec-draft-n-max 8')
    assert "has a recurrent state" in said(found)["bad-model-file"]
    assert "draft" not in found["command"].partition(".gguf")[2]


def test_force_keeps_what_the_estimate_is_against(hollow_35b, tmp_path):
    script, small = f'llama-server -m "{hollow_35b}" -c 262144 -ctk f16 -ctv f16', ("--ram", "5G")
    assert imported(tmp_path, script, *small)["kv_k"] is None
    assert imported(tmp_path, script, *small, "--force")["kv_k"] == "f16"


def test_a_ninfer_script_still_yields_to_a_failed_start(tmp_path, fresh_home):
    write_model(tmp_path / "m.ninfer")
    fake = FakeNinfer(tmp_path, [REPORTED])
    (script := tmp_path / "start.sh").write_text(
        "ninfer-serve m.ninfer --max-context 131072 --prefill-chunk 1792 --kv-dtype q4 --spec mtp "
        "--draft-tokens 3 --embedding-host --vision --vision-max-tokens 2048 --temperature 0.5",
        encoding="utf-8",
    )
    with serving("--from", script, "--engine", fake.path, env=without_cards()):
        first, second = fake.launches
    assert (first["reservation"], second["options"]["--max-context"]) == (2_938_879_232, 131_072)
    assert "0.5" in second["arguments"]


def test_typed_flags_win_over_those_that_they_contradict(tiny, tmp_path):
    script = "llama-server -m gone.gguf -c 4096 -ctk q8_0 -ctv q8_0 -ot a=CPU --host 0.0.0.0"
    values = imported(tmp_path, script, tiny, "-c", "2048", "-ctk", "f16")
    goal = Request.of(values).goal
    assert (values["model"], values["host"], goal.total_context) == (str(tiny), None, 2048)
    assert goal.pinned == {"kv_k": "f16", "tensor_overrides": (("a", "CPU"),)}
    assert imported(tmp_path, script, tiny, "--api-key", "k")["host"] == "0.0.0.0"


def test_a_key_in_the_environment_keeps_the_scripts_host(tiny, tmp_path, monkeypatch):
    served = []

    def listening(*arguments):
        served.append(arguments)
        raise SystemExit(0)

    monkeypatch.setattr(sys.modules["tightfit.cli.serve"], "listening", listening)
    (script := tmp_path / "a.sh").write_text(f"llama-server -m '{tiny}' --host 0.0.0.0", "utf-8")
    for key in ("k", " , "):
        monkeypatch.setenv("TIGHTFIT_API_KEY", key)
        run("serve", "--from", script, "--no-conversations", "--engine", "embedded")
    assert [each[0] for each in served] == ["0.0.0.0", "127.0.0.1"]


def test_what_cannot_work_here_is_left_out(tiny, tmp_path, capsys):
    values = imported(tmp_path, "[a]\nt = 1\n[b]\not = a=CUDA7\nub = 64", tiny, entry="b")
    assert Request.of(values).goal.pinned == {"ubatch": 64}
    assert "Left out -ot a=CUDA7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("[a]\nc = 1\n[b]\nc = 2", "--entry one of: a, b"),
        ("llama-server -m gone.gguf", "gone.gguf is not here"),
        ("llama-server -m 'TINY' --api-key $KEY", "TIGHTFIT_API_KEY"),
        ("CUDA error: out of memory", "is a log"),
    ],
)
def test_refusals(tiny, tmp_path, script, words):
    with pytest.raises(BadInput, match=words):
        imported(tmp_path, script.replace("TINY", str(tiny)))


def test_a_model_or_a_script_is_needed(fresh_home):
    done = tightfit("serve")
    assert (done.returncode, "--from" in done.stderr) == (2, True)


def test_it_keeps_repeated_flags_and_those_for_the_engine(tiny, tmp_path, llama_server, capsys):
    (tmp_path / "answer.gbnf").write_text('root ::= "a"', encoding="utf-8")
    script = (
        f'llama-server -m "{tiny}" -c 1024 --override-kv a=int:1 --override-kv b=str:c -l 5+1 '
        "-l 6-1 --grammar-file answer.gbnf --context-shift --cache-reuse 64 --mirostat 2 --prio 2"
    )
    pinned = Request.of(imported(tmp_path, script, "--engine", llama_server)).goal.pinned
    assert pinned == {
        **{"context": 1024, "metadata": (("a", 1), ("b", "c")), "logit_bias": ("5+1", "6-1")},
        "engine_args": ("--grammar-file", str(tmp_path / "answer.gbnf")),
        **{"context_shift": True, "cache_reuse": 64, "mirostat": 2},
    }
    assert "Left out --prio: it only tunes" in capsys.readouterr().err
    pinned = Request.of(imported(tmp_path, script, "--engine", "embedded")).goal.pinned
    assert pinned.keys() == {"context", "context_shift", "cache_reuse", "mirostat", "logit_bias"}
    assert "--grammar-file: The embedded engine cannot take that" in capsys.readouterr().err


def test_typed_flags_for_the_engine_join_the_scripts(tiny, tmp_path, llama_server):
    script = f'llama-server -m "{tiny}" -c 1024 --special'
    values = imported(tmp_path, script, "--engine", llama_server, "--", "--prio", "0")
    flags = Flags(values, typed={"engine_args": (("--prio",), ("0",))})
    merged = flags.for_model({"engine_args": values["engine_args"]})
    assert Request.of(merged).goal.pinned["engine_args"] == ("--special", "--prio", "0")
