"""A llama-server command works with `tightfit serve` in its place, and every flag is answered."""

import base64
import json
import shlex
import shutil
from pathlib import Path

import click
import pytest

from support import models
from support.command import serving, tightfit
from support.talk import bitmap
from tightfit.cli import tightfit as root
from tightfit.cli.options import Request
from tightfit.conversations.origin import origin_of
from tightfit.engine.known_flags import SPELLINGS
from tightfit.engine.other_flags import EQUIVALENTS, LEFT_OUT, OWNED, REFUSED
from tightfit.model.model import load_model
from tightfit.runtime.facts import settings_facts
from tightfit.server.defaults import with_samplers
from tightfit.settings import Settings

CASES = Path(__file__).parent / "data" / "cases"
HELLO = [{"role": "user", "content": "Hello"}]
# The flags that people were seen to bring, and the setting that each pins or the note that it gets.
COMMON = {
    "--jinja": {},
    "-fa": {"flash_attention": "on"},
    "-fa 1": {"flash_attention": "on"},
    "-ngl all": {"gpu_layers": 999},
    "-ngl auto": {},
    "-ngl -1": {},
    "--spec-type ngram-mod": {"spec_type": "ngram-mod"},
    "--no-mmap": "the plan decides",
    "--mlock": "the plan decides",
    "--fit on": "--vram",
    "--reasoning-budget 16": {"reasoning_budget": 16},
    "--reasoning off": {"reasoning": "off"},
    "--reasoning-format none": {"reasoning_format": "none"},
    """--chat-template-kwargs '{"a": 1}'""": {"template_arguments": '{"a":1}'},
    r"""--chat-template-kwargs '{\"a\": 1}'""": {"template_arguments": '{"a":1}'},
    "--chat-template chatml": {"template_text": "chatml"},
    "--swa-full": {"swa_full": True},
    "-nkvo": {"kv_offload": False},
    "-sm none": {"split_mode": "none"},
    "-mg 1": {"main_gpu": 1},
    "-dev CUDA1": {"devices": ("CUDA1",)},
    "-md org/draft": {"draft_model": "org/draft"},
    f"--lora {shlex.quote(__file__)}": {"adapters": ((__file__, 1.0),)},
    "--embedding": "--pooling",
    "--reranking": {"pooling": "rank"},
    "--cache-reuse 256": {"cache_reuse": 256},
    "--context-shift": {"context_shift": True},
    "--no-context-shift": {"context_shift": False},
    "--metrics": "/metrics",
    "--no-webui": "--api-key",
    "--no-warmup": "the plan decides",
    "--cont-batching": "always on",
    "--dry-multiplier 0.8": {"dry_multiplier": 0.8},
    "--timeout 600": "as long as",
    "--log-file out.log": "-v writes",
    "--image-min-tokens 1024": {"image_min_tokens": 1024},
    "--override-kv a.b=int:4,c=str:d": {"metadata": (("a.b", 4), ("c", "d"))},
}


@pytest.fixture(params=["embedded", "llama_server"])
def every_engine(request):
    engine = "embedded" if request.param == "embedded" else request.getfixturevalue(request.param)
    return "--engine", engine, "--vram", 0


def parsed(line, command="serve"):
    parent = click.Context(root, info_name="tightfit")
    return root.get_command(parent, command).make_context(command, shlex.split(line), parent).params


def pins(line):
    return Request.of(parsed(line) | {"model": "any"}).goal.pinned


def problems(line, command="serve"):
    with pytest.raises(click.UsageError) as raised:
        parsed(line, command)
    return raised.value.message


@pytest.mark.parametrize(("flags", "result"), COMMON.items())
def test_a_common_flag_is_taken_or_gets_a_note(flags, result, capsys):
    pinned, note = pins(f"m.gguf {flags}"), capsys.readouterr().err
    if isinstance(result, dict):
        assert pinned == result and "Left out" not in note
    else:
        assert pinned == {} and note.count("\n") == 1
        assert note.startswith(f"Left out {flags.split()[0]}:") and result in note


@pytest.mark.parametrize("command", ["serve", "run", "plan", "tune", "bench"])
def test_no_flag_of_llama_cpp_is_unknown_or_dropped_silently(command, capsys, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    plain = parsed("m.gguf", command)
    for name, flag in {flag.on[0]: flag for flag in SPELLINGS.values()}.items():
        if name in ("-h", "--jinja", "-hft", "--offline"):
            continue
        try:
            values = parsed(f"m.gguf {name} {' 7' * flag.values}", command)
        except click.UsageError as error:
            assert "No such option" not in error.message, name
        else:
            assert values != plain or name in capsys.readouterr().err, name


def test_the_tables_name_flags_as_the_list_does():
    for name in (*LEFT_OUT, *REFUSED, *EQUIVALENTS, *OWNED):
        assert SPELLINGS[name].name == name


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("-m a.gguf", "a.gguf"),
        ("--model=a.gguf -c4096", "a.gguf"),
        ("-hf org/repo:Q4_K_M", "org/repo:Q4_K_M"),
        ("-hff b.gguf --hf-repo org/repo:Q8_0", "org/repo:b.gguf"),
        ("-t 2 -- -a.gguf", "-a.gguf"),
    ],
)
def test_the_model_is_named_as_for_llama_server(line, model):
    assert parsed(line)["models"] == (model,)
    assert parsed(line, "plan")["model"] == model


def test_the_prompt_stays_the_prompt():
    for line, prompt in {
        "Hello -m a.gguf": "Hello",
        "a.gguf -- '--fast is what?'": "--fast is what?",
        "a.gguf -- --fast": "--fast",
        "a.gguf Hello -- --fast 1": "Hello",
    }.items():
        values = parsed(line, "run")
        assert (values["model"], values["prompt"]) == ("a.gguf", prompt)


def test_flags_that_tightfit_owns_become_its_own(tmp_path, capsys):
    (keys := tmp_path / "keys.txt").write_bytes("one\r\n\r\ntwo \r\n".encode("utf-16"))
    values = parsed(
        f"m.gguf --sleep-idle-seconds 90 --cors-origins http://a,app://b --api-key-file '{keys}'"
    )
    assert (values["idle_unload"], values["api_key"]) == (90, "one,two")
    assert values["origins"] == ("http://a", "app://b")
    assert "--sleep-idle-seconds is taken as tightfit's --idle-unload" in capsys.readouterr().err


def test_keys_and_names_add_up(tmp_path):
    (keys := tmp_path / "keys.txt").write_text("two\n", encoding="utf-8")
    values = parsed(f"m.gguf --api-key one --api-key-file '{keys}' --api-key three -a x --alias y")
    assert (values["api_key"], values["alias"]) == ("one,two,three", "x,y")


def test_llama_cpps_key_variable_gets_a_note(monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_API_KEY", "secret")
    parsed("m.gguf --api-key k")
    assert capsys.readouterr().err == ""
    parsed("m.gguf")
    assert "Left out LLAMA_API_KEY" in capsys.readouterr().err


def test_commands_of_older_builds_keep_their_other_flags(capsys):
    pinned = pins("m.gguf --log-colors --temp 0.5 --spec-type ngram-mod --draft-max 64")
    assert pinned == {"temperature": 0.5, "spec_type": "ngram-mod", "draft_tokens": 0}
    assert "Left out --spec-draft-n-max" in capsys.readouterr().err


def test_none_clears_the_breakers_before_it():
    request = with_samplers({}, Settings(dry_breakers=(":", "none", r"\t", r"\\n", r"\d")))
    assert request == {"dry_sequence_breakers": ["\t", r"\n", r"\d"]}


def test_shared_results_hold_no_path_from_any_flag(tmp_path):
    (folder := tmp_path / "private folder").mkdir()
    (file := folder / "f.gguf").touch()
    pinned = pins(
        f"m.gguf -md '{file}' --lora '{file}:0.5' --chat-template-file '{file}' "
        f"--override-kv 'a=str:/private/f' --reasoning-budget-message 'See {file}' "
        f"--control-vector-scaled '{file}:2,{file}:3' -- '--new={file}'"
    )
    shared = settings_facts(Settings(**pinned))
    assert "private" not in json.dumps(shared)
    assert (shared["draft_model"], shared["adapters"]) == ("f.gguf", (("f.gguf", 0.5),))


def test_all_wrong_flags_are_reported_at_once():
    message = problems("m.gguf --resoning off -ctk q3 --frobnicate --api-prefix /a --emit sh -n")
    assert [line.split(".")[0][:32] for line in message.splitlines()] == [
        "No such option: --resoning",
        "Invalid value for '-ctk' / '--ca",
        "No such option: --frobnicate",
        "--api-prefix is not taken: tight",
        "--emit is for `tightfit plan`",
        "-n takes a value",
    ]
    assert message.count("Did you mean") == 1 and "Did you mean --reasoning?" in message


@pytest.mark.parametrize("flag", ["--lore-file", "--fmoe", "-rtr", "--gpu", "--think", "--quiet"])
def test_no_suggestion_is_far_fetched(flag):
    assert "Did you mean" not in problems(f"m.gguf {flag}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-- --port 1", "has to know --port"),
        ("-- -c 5", "has to know -c"),
        ("--engine-arg --api-key --engine-arg=k", "has to know --api-key"),
        ("--api-key --host 127.0.0.1", "--api-key takes a value"),
        ("--log-file --temp 0", "--log-file takes a value"),
        ("\u2013ngl 99", "Type it as -ngl"),
        ("\u2014ctx-size 99", "Type it as --ctx-size"),
        ("--chat-template llama3", "--chat-template-file"),
        ("--chat-template-kwargs {enable_thinking:false}", "quotes"),
        ("""--chat-template-kwargs '{"enable_thinking":"false"}'""", "without quotes"),
        ("--override-kv a=4", "KEY=TYPE:VALUE"),
        ("--samplers top_k;warmth", "temperature"),
        ("-hff a.gguf", "-hf"),
    ],
)
def test_what_cannot_work_is_refused(flags, cause):
    assert cause in problems(f"m.gguf {flags}")


def test_variables_and_unusable_values_get_a_note(monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "5")
    assert pins("m.gguf -cram -1 -n -2") == {}
    notes = capsys.readouterr().err
    assert "Left out -cram -1, -n -2" in notes and "Left out LLAMA_ARG_CTX_SIZE" in notes


def test_a_whole_command_serves_with_its_samplers(tiny, every_engine):
    wanted = {
        **{"--xtc-probability": 0.5, "--xtc-threshold": 0.25},
        **{"--dry-multiplier": 0.75, "--dry-base": 1.5, "--dry-allowed-length": 3},
        **{"--dry-penalty-last-n": 99, "--dynatemp-range": 0.5, "--mirostat": 2},
    }
    command = [
        *("-m", tiny, "-c", 1024, "--jinja", "--no-mmap", "--metrics", "--sampler-seq", "kt"),
        *("-l", "70+99", "--top-n-sigma", 1.5),
        *("--dry-sequence-breaker", ":", "--dry-sequence-breaker", "\\n", "-a", "one, two"),
        *("--reasoning-format", "none", "--chat-template", "<{{ messages[0].content }}{{ a }}>"),
        *("--chat-template-kwargs", '{"a": "!"}', *(x for pair in wanted.items() for x in pair)),
    ]
    with serving(*command, *every_engine) as server:
        params = server.http.get("/props").json()["default_generation_settings"]["params"]
        chat, biased = {"messages": HELLO}, server.complete("Hello", mirostat=0).json()
        usual = server.http.post("/apply-template", json=chat).json()
        assert server.status()["model"]["name"] == "one"
        own = server.http.post("/apply-template", json=chat | {"chat_template_kwargs": {"a": "?"}})
    assert {flag: params[flag[2:].replace("-", "_")] for flag in wanted} == wanted
    assert params["samplers"] == ["top_k", "temperature"]
    assert (usual["prompt"], own.json()["prompt"]) == ("<Hello!>", "<Hello?>")
    assert biased["tokens"] == [70] * 24
    used = biased["generation_settings"]
    assert (used["top_n_sigma"], used["dry_sequence_breakers"]) == (1.5, [":", "\n"])
    assert "Left out --no-mmap" in server.printed


def test_flags_after_the_dashes_reach_llama_server(tiny, llama_server):
    flags = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
    passed = ("--", "--top-k", "3", "--prio", "0")
    arguments = (tiny, "--context", "1k", "--vram", 0, "--engine", llama_server, *flags, *passed)
    with serving(*arguments) as server:
        params = server.http.get("/props").json()["default_generation_settings"]["params"]
        assert server.engine.cmdline().count("--prio") == 1
        counts = [
            len(
                server.http.post("/tokenize", json={"content": "a", "add_special": on}).json()[
                    "tokens"
                ]
            )
            for on in (False, True)
        ]
    assert params["top_k"] == 3 and counts[1] == counts[0] + 1
    assert "gets --top-k --prio unchanged. The plan does not count" in server.printed


def test_the_embedded_engine_says_which_engine_can(tiny, llama_server, monkeypatch):
    flags = (tiny, "--context", "1k", "--override-kv", "a=int:1", "--grammar", 'root ::= "a"')
    done = tightfit("plan", *flags, "--engine", "embedded")
    assert done.returncode == 2
    assert "cannot take --override-kv or --grammar, but any llama-server can" in done.stderr
    monkeypatch.setenv("PATH", str(Path(llama_server).parent))
    script = tightfit("plan", *flags, "--reasoning", "off", "--emit", "sh").stdout
    assert str(llama_server) in script and "--reasoning off" in script
    assert "--override-kv a=int:1" in script and """--grammar 'root ::= "a"'""" in script


def test_the_plan_counts_overridden_metadata(hollow_35b):
    def plan(*flags):
        machine = Path(__file__).parents[1] / "examples" / "machines" / "p2000.toml"
        return tightfit("plan", hollow_35b, "--machine", machine, "--json", *flags)

    key = "qwen35moe.expert_used_count"
    usual, fewer = (json.loads(plan(*x).stdout) for x in ((), ("--override-kv", f"{key}=int:2")))
    assert (
        fewer["estimated_decode_tps"]["at_start"] > 1.2 * usual["estimated_decode_tps"]["at_start"]
    )
    assert "the model has it as int" in plan("--override-kv", f"{key}=str:2").stderr


def test_a_file_among_the_engines_flags_is_part_of_a_states_origin(tiny, tmp_path):
    def origin():
        settings = Settings(
            engine_args=("--control-vector-scaled", f"{vector}:0.5", "--log-file", str(log))
        )
        return origin_of(load_model(tiny), "engine", None, settings, rotated=True)

    (vector := tmp_path / "v.gguf").write_bytes(b"one")
    (log := tmp_path / "engine.log").touch()
    before = origin()
    assert origin() == before
    log.write_bytes(b"a further line")
    assert origin() == before
    vector.write_bytes(b"other")
    assert origin() != before


def thought(server, **fields):
    request = {"messages": HELLO, "max_tokens": 64} | fields
    answer = server.http.post("/v1/chat/completions", json=request).json()
    return answer["usage"]["completion_tokens_details"]["reasoning_tokens"]


def test_reasoning_is_the_servers_default_and_a_request_overrides_it(tiny, every_engine):
    flags = ("--context", "1k", "--temp", 0, "--reasoning", "off", "--reasoning-budget", 9)
    with serving(tiny, *flags, *every_engine) as server:
        assert thought(server) == 0
        answer = server.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 64})
        assert [item["type"] for item in answer.json()["output"]] == ["message"]
        assert thought(server, enable_thinking=True) in (8, 9)  # the newline after <think> counts
        assert thought(server, thinking_budget_tokens=20) in (19, 20)


def test_thinking_can_stay_in_the_text(tiny, every_engine):
    flags = ("--context", "1k", "--temp", 0, "--reasoning-format", "none")
    with serving(tiny, *flags, *every_engine) as server:
        usual, own = (
            server.http.post(
                "/v1/chat/completions", json={"messages": HELLO, "max_tokens": 16} | fields
            ).json()["choices"][0]["message"]
            for fields in ({}, {"reasoning_format": "deepseek"})
        )
    assert "</think>" in usual["content"] and not usual.get("reasoning_content")
    assert "</think>" not in own["content"] and own["reasoning_content"]


def test_a_small_picture_gets_the_tokens_that_were_asked_for(tiny, tmp_path, every_engine):
    projector = models.projector(tmp_path / "mmproj.gguf", 256, "pixtral")
    address = f"data:image/x-portable-pixmap;base64,{base64.b64encode(bitmap(1)).decode()}"
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}
    flags = ("--context", "1k", "--mmproj", projector, "--image-min-tokens", 400)
    with serving(tiny, *flags, *every_engine) as server:
        request = {"messages": [picture], "max_tokens": 1}
        answer = server.http.post("/v1/chat/completions", json=request).json()
    assert answer["usage"]["prompt_tokens"] > 400  # it has only 16 patches


def test_a_script_keeps_its_thinking_budget(tiny, tmp_path):
    (tmp_path / "models").mkdir()
    shutil.copy(tiny, tmp_path / "models" / "tiny.gguf")
    script = shutil.copy(CASES / "thinking-flags.yaml", tmp_path)
    with serving("--from", script, "--temp", 0, "--engine", "embedded") as server:
        assert thought(server) in (15, 16)
    assert "Left out --reasoning" not in server.printed
    assert "Left out --chat-template" not in server.printed


@pytest.mark.slow
def test_shifting_goes_on_past_the_context_and_reuses_what_moved(smollm, every_engine):
    flags = ("--context", 256, "--context-shift", "--cache-reuse", 16, "-t", 1)
    with serving(smollm, *flags, *every_engine) as server:
        tokens = list(range(1000, 1200))
        server.complete(tokens, n_predict=1, cache_prompt=True)
        moved = server.complete(tokens[:20] + tokens[40:], n_predict=90, cache_prompt=True).json()
        assert moved["timings"]["cache_n"] > 150 and len(moved["tokens"]) == 90
        assert server.status()["warnings"] == []


def test_a_hybrid_model_says_that_it_cannot_shift(tiny):
    done = tightfit("run", tiny, "Hi", "-n", 2, "--context-shift", "--reasoning", "off", "--json")
    assert "--context-shift does nothing here" in done.stderr
    assert json.loads(done.stdout)["reasoning_content"] == ""
