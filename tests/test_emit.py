"""`plan --emit`. test_real_shells.py gives what it writes to the shells themselves."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import httpx2
import pytest
import yaml

from support.command import eventually, tightfit
from tightfit.doctor.scripts.forms import read_script
from tightfit.engine.flags import Flag, flatten
from tightfit.errors import BadInput
from tightfit.report.scripts import write_script

PATH = "C:\\我的 models\\it's 100% & $HOME `x` !.gguf"
FLAGS = [Flag("--model", PATH), Flag("--override-tensor", r"blk\.(0|1)\.ffn=CPU"), Flag("--jinja")]


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_sh_passes_every_word_unchanged(tmp_path):
    echo = tmp_path / "my echo"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n', encoding="utf-8")
    echo.chmod(0o755)
    script = write_script("sh", str(echo), "model", FLAGS)
    words = subprocess.check_output(["sh", "-s", "extra"], input=script, encoding="utf-8")
    assert words.splitlines() == [*flatten(FLAGS), "extra"]


def test_bat():
    assert write_script("bat", "llama-server", "model", FLAGS).split("\r\n")[3:] == [
        "llama-server ^",
        '  --model "C:\\我的 models\\it\'s 100%% & $HOME `x` !.gguf" ^',
        '  --override-tensor "blk\\.(0|1)\\.ffn=CPU" ^',
        "  --jinja ^",
        "  %*",
        "",
    ]


def test_ps1():
    script = write_script("ps1", "llama-server", "model", FLAGS)
    assert script.startswith("\ufeff$flags = @(\n")
    assert "  '--model', 'C:\\我的 models\\it''s 100% & $HOME `x` !.gguf'\n" in script
    assert script.endswith("  '--jinja'\n)\n& 'llama-server' @flags @args\n")


def test_llama_swap():
    (model,) = yaml.safe_load(write_script("llama-swap", "server", "a: #b", FLAGS))[
        "models"
    ].items()
    assert model[0] == "a: #b"
    assert shlex.split(model[1]["cmd"]) == ["server", "--port", "${PORT}", *flatten(FLAGS)]


@pytest.mark.parametrize(
    ("form", "path"), [("ini", "a#b"), ("llama-swap", "${x}"), ("bat", "a\nb")]
)
def test_what_a_format_cannot_hold_is_refused(form, path):
    with pytest.raises(BadInput, match="cannot hold"):
        write_script(form, "llama-server", "model", [Flag("--model", path)])


@pytest.mark.parametrize("form", ["sh", "ini"])
def test_plain_llama_server_runs_it(llama_server, tiny, tmp_path, form):
    model = shutil.copy(tiny, tmp_path / "it's 我的 $model.gguf")
    flags = (model, "--engine", llama_server, "--context", "3k", "-np", "2", "--temp", "0.5")
    script = tmp_path / f"start.{form}"
    script.write_text(tightfit("plan", *flags, "--emit", form).stdout, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["sh", script] if form == "sh" else [llama_server, "--models-preset", script]

    def props():
        with suppress(httpx2.HTTPError):
            url = f"http://127.0.0.1:{port}/props"
            return httpx2.get(url, params={"model": model.stem}, trust_env=False).raise_for_status()

    with subprocess.Popen([*command, "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            served = json.loads(eventually(props, 60).content)
        finally:
            process.terminate()
    defaults = served["default_generation_settings"]
    assert (served["total_slots"], defaults["n_ctx"]) == (2, 3072)
    assert defaults["params"]["temperature"] == 0.5


@pytest.mark.parametrize(
    ("form", "suffix"), [("sh", ".sh"), ("bat", ".bat"), ("ps1", ".ps1"), ("llama-swap", ".yaml")]
)
@pytest.mark.parametrize("value", ['{"enable_thinking":false}', '{"a":"b & c"}'])
def test_json_is_written_and_read_back(form, suffix, value):
    script = write_script(form, "llama-server", "model", [Flag("--chat-template-kwargs", value)])
    (command,) = read_script(script.replace("\r\n", "\n"), suffix, ".")
    assert command.words[command.words.index("--chat-template-kwargs") + 1] == value


def test_a_preset_loses_no_value():
    overrides = [Flag("--override-kv", "a=int:1"), Flag("--override-kv", "b=int:2")]
    assert write_script("ini", "", "m", overrides) == "[m]\noverride-kv = a=int:1,b=int:2\n"
    for flags in ([Flag("-l", "5+1"), Flag("-l", "6+1")], [Flag("-l", "1"), Flag("2")]):
        with pytest.raises(BadInput, match="only one value of -l"):
            write_script("ini", "", "m", flags)
