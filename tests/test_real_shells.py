"""The doctor's readers and `plan --emit`, against bash, PowerShell 7 and Wine's cmd.

Each runs our own scripts, with a llama-server that only prints its arguments.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.native import MINGW, missing, need
from tightfit.doctor.scripts.forms import read_script
from tightfit.engine.flags import Flag, flatten
from tightfit.report.scripts import typed_line, write_script
from tightfit.text import read_text

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")
SCRIPTS = Path(__file__).parent / "data/shells"
STUB = "#!/bin/sh\nprintf '\\002'; printf '%s\\037' \"$@\"; printf '\\003'\n"
WINDOWS_STUB = r"""
#include <stdio.h>
#include <windows.h>
int wmain(int count, wchar_t** words) {
    char text[4096];
    putchar(2);
    for (int at = 1; at < count; ++at) {
        WideCharToMultiByte(CP_UTF8, 0, words[at], -1, text, sizeof text, 0, 0);
        printf("%s\037", text);
    }
    putchar(3);
}
"""
AWKWARD = [
    *("C:\\my models\\it's 100% & $HOME `x` !a! ^ (1).gguf", r"blk\.(0|1)\.ffn=CPU", "3,1"),
    *("%PATH%", "a b\\", "<a>;#@b", "-1", "0.50", "C:\\a\\b", ".*exps=CPU"),
]
QUOTED = ['{"a":false}', '{"a":"b & c (5%) ^"}', 'root ::= "a"', '5" > 4', r'{"a":"\"x\\"}']
NOT_FOR_CMD = ['{"a": false}', "我的 模型", "it\u2019s \u201cx\u201d"]


@pytest.fixture(scope="module", params=["sh", "ps1", "bat"])
def shell(request, tmp_path_factory):
    """Runs a script, and returns its path and the words of each command."""
    form, folder = request.param, tmp_path_factory.mktemp("shell")
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    environment |= {"LC_ALL": "C.UTF-8", "PATH": f"{folder}:{environment['PATH']}"}
    (folder / "llama-server").write_text(STUB, encoding="utf-8")
    (folder / "llama-server").chmod(0o755)
    if form == "sh":
        need("bash")
        program = ["bash"]
    elif form == "ps1":
        powershell = os.environ.get("TIGHTFIT_TEST_POWERSHELL") or missing("PowerShell")
        program = [powershell, "-NoProfile", "-File"]
        environment |= {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        environment |= {"DOTNET_ROOT": str(Path(powershell).parents[1] / "lib/dotnet")}
        environment |= {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}
    else:
        program = [*request.getfixturevalue("wine"), "cmd", "/c"]
        (folder / "llama-server").unlink()
        build = [MINGW, "-municode", "-x", "c++", "-", "-o", folder / "llama-server.exe"]
        subprocess.run(build, input=WINDOWS_STUB, encoding="utf-8", check=True)

    def run(content, *arguments, typed=""):
        (script := folder / f"script.{form}").write_bytes(content)
        command = [*program, script.name if form == "bat" else script, *arguments]
        done = subprocess.run(
            command,
            input=typed.encode(),
            capture_output=True,
            cwd=folder,
            env=environment,
            timeout=120,
        )
        printed = re.findall("\x02(.*?)\x03", done.stdout.decode(errors="replace"), re.S)
        assert printed, done.stdout + done.stderr
        return script, [tuple(each.split("\x1f")[:-1]) for each in printed]

    run.form = form
    return run


def as_read(script):
    return read_script(read_text(script), script.suffix, str(script.parent))


@pytest.mark.parametrize("name", ["words", "flow"])
def test_the_reader_gives_the_words_that_the_shell_does(shell, name):
    script, real = shell((SCRIPTS / f"{name}.{shell.form}").read_bytes())
    read = [each.words for each in as_read(script) if each.by_default]
    assert sorted(read) == sorted(real)


def test_each_entry_of_a_menu_is_what_that_answer_runs(shell):
    content = (SCRIPTS / f"menu.{shell.form}").read_bytes()
    real = {answer: shell(content, typed=f"{answer}\n") for answer in "123"}
    read = {each.choice: [each.words] for each in as_read(real["1"][0])}
    assert read == {answer: words for answer, (_, words) in real.items()}


def test_what_plan_emits_reaches_the_engine_unchanged(shell):
    for values in (AWKWARD + NOT_FOR_CMD * (shell.form != "bat"), QUOTED + AWKWARD):
        flags = [Flag("--alias", value) for value in values]
        script = write_script(shell.form, "llama-server", "model", flags)
        assert shell(script.encode(), "extra")[1] == [(*flatten(flags), "extra")]


def test_the_suggested_command_reaches_the_program_unchanged(shell):
    name = {"sh": "sh", "ps1": "powershell", "bat": "cmd"}[shell.form]
    # A batch file treats % otherwise than the prompt does.
    words = (
        [word for word in AWKWARD if "%" not in word] if name == "cmd" else AWKWARD + NOT_FOR_CMD
    )
    line = typed_line(["llama-server", *words], name)
    assert shell(f"{line}\n".encode())[1] == [tuple(words)]
