"""`serve --config`, and `serve --from` with a file of several models."""

import shutil
from pathlib import Path

import pytest

from support.command import eventually, serving
from tightfit.cli.config import read_config
from tightfit.cli.serve import serve
from tightfit.errors import BadInput
from tightfit.units import GiB

pytestmark = pytest.mark.usefixtures("fresh_home")
EXAMPLE = Path(__file__).parents[1] / "examples/serve.toml"


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "serve.toml").write_bytes(text.encode(encoding))
    return read_config(path, serve)


def test_each_model_gets_its_name_and_its_settings(tiny, dense, embedder, tmp_path):
    shutil.copy(dense, tmp_path / "near.gguf")
    (config := tmp_path / "serve.toml").write_text(
        f"""
        api-key = "k"
        context = "1k"
        top-k = 3
        [models."big 3.5"]
        model = '{tiny}'
        context = 2048
        aliases = ["gpt-3, gpt-4", "small"]
        temp = 0.5
        [models.small]
        model = "near.gguf"
        idle-unload = "1s"
        no-kernels = true
        [models.vectors]
        model = '{embedder}'
        context = 256
        """,
        encoding="utf-8",
    )
    with serving("--config", config, "--temp", "0.25") as server:
        assert server.http.get("/v1/models").status_code == 401
        server.http.headers["x-api-key"] = "k"
        assert server.models("context") == {"big 3.5": 2048, "small": 1024, "vectors": 256}
        answer = server.complete("a", model="gpt-4").json()
        assert (answer["model"], answer["generation_settings"]["top_k"]) == ("big 3.5", 3)
        assert server.complete("a", model="small").json()["model"] == "small"
        big, small, _ = (plan["settings"] for plan in server.models("plan").values())
        assert (big["temperature"], big["kernels"], small["kernels"]) == (0.25, True, False)
        eventually(lambda: server.models("state")["small"] == "unloaded")
        assert server.models("state")["big 3.5"] == "ready"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_as_editors_save_it(tmp_path, encoding):
    text = EXAMPLE.read_text(encoding="utf-8").replace("\n", "\r\n")
    common, entries = read(tmp_path, text, encoding)
    assert (common["ram"], common["origins"]) == (12 * GiB, ("app://obsidian.md",))
    assert [each.values["alias"] for each in entries] == ["coder", "granite-3.1", "embed"]
    assert entries[0].values["context"] == 102_400


def test_keys_and_values_as_people_type_them(tmp_path):
    text = '[models.a]\nmodel = "org/repo"\nTop_K = "5"\n"--kernels" = "no"\nts = [3, 1]\nfa = true'
    (entry,) = read(tmp_path, text)[1]
    assert entry.values == {
        **{"model": "org/repo", "alias": "a", "top_k": 5, "kernels": False},
        **{"tensor_split": (3, 1), "flash_attention": "on"},
    }


def test_the_templates_arguments_may_be_a_table(tmp_path):
    text = '[models.a]\nmodel = "org/repo"\nchat-template-kwargs = { enable_thinking = false }'
    assert read(tmp_path, text)[1][0].values["template_arguments"] == '{"enable_thinking":false}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no model"),
        ("[[models]]\nmodel = 'a'", "names no model"),
        ("version = 2\n[models]\na = 'a'", "Upgrade"),
        ("ram = 6G", "Put text in quotes"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("[models.a]\ncontext = 1", "'a' lacks its file"),
        ("version = '1'\n[models.a]\nmodel = ''", "'a' lacks its file"),
        ("[models.qwen3.5]\nmodel = 'a'", r'\[models."qwen3.5"\]'),
        ('[models.a]\nmodel = "C:\\new\\test.gguf"', "single quotes"),
        ('[models.a]\nmodel = "C:\\Users\\a.gguf"', "single quotes"),
        ("[models.a]\nmodel = 'a'\ncontxt = 1", "Did you mean context"),
        ("[models.a]\nmodel = 'a'\ncontext = 'big'", "context of 'a': 'big' is not"),
        ("[models.a]\nmodel = 'a'\nport = 1", "port is for the whole server"),
        ("[models.a]\nmodel = 'a'\nt = 1\nthreads = 2", "Keep only one"),
        ("engine-arg = ['-c', '9']\n[models]\na = 'a'", "has to know -c"),
        ("ram = 6\n[models]\na = 'a'", "Add a unit"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, text)


def test_a_llama_swap_file_serves_all_its_entries(tiny, dense, embedder, tmp_path):
    odd = tmp_path / "odd.gguf"  # which only the engine refuses
    odd.write_bytes(embedder.read_bytes().replace(b"attn_q.weight", b"attn_x.weight"))
    (script := tmp_path / "config.yaml").write_text(
        f"""
groups: {{}}
models:
  one:
    cmd: llama-server --port ${{PORT}} -m "{tiny}" -c 2048
    aliases: [gpt-4]
    filters: {{}}
  two:
    cmd: llama-server --host 0.0.0.0 --port 9 -m "{dense}" -c 1024 --alias other
    ttl: 1
  vectors:
    cmd: llama-server --port ${{PORT}} -m "{embedder}" --embeddings -c 8192
  odd:
    cmd: llama-server -m "{odd}"
  lost:
    cmd: llama-server -m gone.gguf
""",
        encoding="utf-8",
    )
    with serving("--from", script, "--engine", "embedded") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.models("context") == {"one": 2048, "two": 1024, "vectors": 512}
        for name, answering in (("gpt-4", "one"), ("other", "two")):
            assert server.complete("a", model=name).json()["model"] == answering
        eventually(lambda: server.models("state")["two"] == "unloaded")
    for told in (
        "lost is not served",
        "odd: It is not served",
        "Left out filters of one",
        "Left out groups",
    ):
        assert server.printed.count(told) == 1
    assert "--embedding" not in server.printed


def test_a_preset_does_too(tiny, dense, tmp_path):
    text = f"[*]\nc = 1024\n[a]\nmodel = {tiny}\n[b]\nmodel = {dense}\nc = 512"
    (preset := tmp_path / "models.ini").write_text(text, encoding="utf-8")
    with serving("--from", preset, "--engine", "embedded") as server:
        assert server.models("context") == {"a": 1024, "b": 512}
    with serving("--from", preset, "--entry", "b", "--engine", "embedded") as server:
        assert list(server.models("context").values()) == [512]


def test_a_draft_and_loras_lie_beside_the_file(narrow, tmp_path):
    draft, lora = shutil.copy(narrow, tmp_path / "small.gguf"), tmp_path / "a.gguf"
    lora.touch()
    text = "[models.a]\nmodel = 'x'\nmodel-draft = 'small.gguf'\nlora = ['a.gguf', 'a.gguf:0.5']"
    (config := tmp_path / "serve.toml").write_text(text, encoding="utf-8")
    _, (entry,) = read_config(config, serve)
    assert entry.values["draft_model"] == str(draft)
    assert entry.values["adapters"] == (((str(lora), 1.0),), ((str(lora), 0.5),))
