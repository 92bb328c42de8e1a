"""Finding commands in scripts, in the forms that people keep them."""

import json
import re
import shlex
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit.doctor.scripts.forms import read_script
from tightfit.doctor.scripts.invocation import UNKNOWN
from tightfit.engine.flags import Flag, flatten
from tightfit.errors import BadInput
from tightfit.report.scripts import WRITERS, write_script
from tightfit.text import read_text

WORDS = ("-m", "my models/a.gguf", "-c", "8192")
ENDINGS = {"sh": ".sh", "bat": ".bat", "ps1": ".ps1", "ini": ".ini", "llama-swap": ".yaml"}
FORMS = {
    "sh": 'D="my models" # it\'s\nexec ./llama-server -m "${D}/a.gguf" \\\n -c ${C:-8192} "$@"',
    "array": "a=(\n -m 'my models/a.gguf' # it\n)\na+=(-c $((8*1024)))\nllama-server \"${a[@]}\"",
    "split": 'F="-c 8192"\nnohup llama-server -m my\\ models/a.gguf $F > log 2>&1 &',
    "condition": "if true; then llama serve -m 'my models/a.gguf' -c 8192 | tee log; fi",
    "inline comment": "llama-server -m 'my models/a.gguf' \\\n `# long` \\\n -c 8192",
    "here document": "cat <<E\nllama-server -c 1\nE\nllama-server -m 'my models/a.gguf' -c 8192",
    "other name": "pkill llama-server\n\"$BIN\" -m 'my models/a.gguf' -c 8192",
    "nested": "tmux new -d \"llama-server -m 'my models/a.gguf' -c 8192\"",
    "unit": '[Service]\nExecStart=/opt/llama-server -m "my models/a.gguf" \\\n -c 8192\nUser=a',
    "prompt": "(base) me@box:~/x$ llama-server -m 'my models/a.gguf' \\\n> -c 8192\nme@box:~$ ",
    "batch": '@echo off\nset "d=my models"\n:: llama-server -c 1\nif not defined C set C=8192\n'
    'start "llama-server" /b llama-server.exe -m "%D%/a.gguf" ^\n -c %C% > "a log" 2>&1\npause',
    "delayed": '@setlocal EnableDelayedExpansion\nset A=-m "my models/a.gguf"\n'
    'set A=!A! -c 8192\nif "%1"=="x" set A=-c 1\nrem x\nllama-server !A! %*',
    "space after set": 'set E=llama-server.exe  \n"%E%" -m "my models/a.gguf" -c 8192',
    "cmd prompt": 'C:\\llm>llama-server -m "my models/a.gguf" ^\nMore? -c 8192',
    "powershell": "<# llama-server -c 1 #>\n$d = 'my models'\n[int]$C = 8192\n"
    '& "$env:X\\llama-server.exe" -m "$d/a.gguf" `\n -c $c',
    "splat": "param([string]$D = 'my models', [int]$C = 8192)\n"
    "$a = @(\n'-m', (Join-Path $D 'a.gguf') # it\n)\n$a += '-c', $C\n& .\\llama-server.exe @a",
    "process": "Start-Process -FilePath llama-server.exe -NoNewWindow "
    "-ArgumentList '-m \"my models/a.gguf\"', '-c 8192' -WorkingDirectory C:\\x",
    "preset": "version = 1\n[*]\nm = b.gguf\n\n[a] ; x\nm = my models/a.gguf # it\nc = 8192\n",
    "swap": 'macros:\n  bin: llama-server\n  run: ${bin} -m "my models/a.gguf"\n'
    "models:\n  a:\n    cmd: |\n      ${run}\n      # it's long\n      -c 8192\n",
    "compose": "services:\n  llm:\n    image: ghcr.io/ggml-org/llama.cpp:server\n"
    "    command: -m 'my models/a.gguf' -c ${C:-8192}\n  db:\n    image: postgres\n",
    "docker": "sudo docker run --rm -it --name a --gpus=all ghcr.io/ggml-org/llama.cpp:full "
    "--server -m 'my models/a.gguf' -c 8192",
    "markdown": "Here's mine:\n```sh\nC=8192\n```\nThen:\n\n  ```\n  $ llama-server "
    "-m 'my models/a.gguf' \\\n    -c $C\n  ```\n- it's fast",
    "prose": 'It\'s slow with `llama-server -m "my models/a.gguf" -c 8192`, why?',
    "sentence": "I use: llama-server -m 'my models/a.gguf' -c 8192, but it is slow.",
    "block": '@echo off\nif 1 equ 1 (set C=8192)\nif exist a (llama-server -m "my models/a.gguf" '
    "-c %C%) else (echo no)",
    "window": '@echo off\nset M=-m "my models/a.gguf"\nstart "llama-server" cmd /k llama-server '
    "%M% -c 8192",
    "session": "tmux new -d -s llama-server \"llama-server -m 'my models/a.gguf' -c 8192\"",
    "housekeeping": "sudo pkill llama-server\nsudo cp llama-server /opt\ncommand -v llama-server\n"
    "sudo journalctl -u llama-server -f\nsudo -u a llama-server -m 'my models/a.gguf' -c 8192",
    "parameters": "param(\n[ValidateRange(1, 9999)][int]$C = 8192,\n$M = 'my models/a.gguf',\n"
    "[switch]$Fast\n)\n& llama-server -m $M -c $C",
    "table": "$o = @{\n Model = 'my models/a.gguf' # it\n Ctx = 8192 }\n"
    'llama-server -m $o.Model -c "$($o.Ctx)"',
    "unit's comment": '[Service]\nExecStart=-llama-server -m "my models/a.gguf" \\\n# -t 1 \\\n'
    ' -c ${C}\nEnvironment="A=1" "C=8192"',
    "expression": "$run = 'C:\\a\\llama-server' + \" ```n -m 'my models/a.gguf' -c 8192\"\n"
    "Invoke-Expression $run",
    "web page": "llama-server\N{NO-BREAK SPACE}-m 'my models/a.gguf' -c 8192",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_words(form):
    assert [(each.words, each.breaks) for each in read_script(FORMS[form])] == [(WORDS, ())]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gbk"])
def test_encodings_and_line_endings(tmp_path, encoding, newline):
    script = 'set M=模型.gguf\nllama-server -m "%M%" ^\n -c 1\n'.replace("\n", newline)
    (path := tmp_path / "a").write_bytes(script.encode(encoding))
    (found,) = read_script(read_text(path))
    assert (found.words, found.breaks) == (("-m", "模型.gguf", "-c", "1"), ())


@pytest.mark.parametrize(
    ("script", "ending", "line", "why"),
    [
        ("llama-server -t 1 \\ \n -c 2", ".sh", 1, "a space"),
        ("llama-server -t 1 \\ # one\n -c 2", ".sh", 1, "a comment"),
        ("llama-server -t 1 \\\n# -t 2 \\\n -c 2", ".sh", 3, "not continued"),
        ("llama-server -t 1 `\n -c 2", ".sh", 1, "not with `"),
        ("llama-server -t 1 ^ \n -c 2", ".bat", 1, "a space"),
        ("llama-server -t 1 \\\n -c 2", ".bat", 1, "not with \\"),
        ("llama-server -t 1 ^\n rem -t 3 ^\n -c 2", ".bat", 2, "a comment"),
        ("llama-server -t 1\n -c 2", ".bat", 2, "not continued"),
        ("llama-server -t 1 ` \n -c 2", ".ps1", 1, "a space"),
        ("llama-server -t 1 ^\n -c 2", ".ps1", 1, "not with ^"),
    ],
)
def test_broken_continuations(script, ending, line, why):
    (found,) = read_script(script, ending)
    ((at, reason),) = found.breaks
    assert (found.words, at) == (("-t", "1", "-c", "2"), line)
    assert why in reason


@pytest.mark.parametrize(
    ("script", "ending", "value"),
    [
        ('llama-server -m "$(dirname "$0")/a"', ".sh", "/here/a"),
        (
            'D="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\nllama-server -m $D',
            "",
            "/here/..",
        ),
        ('llama-server -m "$(dirname "$OTHER")"', ".sh", f"{UNKNOWN}$(...)"),
        ("llama-server -ts 3,1", ".ps1", "3,1"),
        ("llama-server -c $unset.Ctx", ".ps1", f"{UNKNOWN}$unset.Ctx"),
        ('start "llama-server" cmd /k "llama-server -m D:\\m\\a"', ".bat", "D:\\m\\a"),
        ("ExecStart=llama-server -m %h/a", ".service", "~/a"),
    ],
)
def test_values(script, ending, value):
    assert [each.words[1:] for each in read_script(script, ending, "/here")] == [(value,)]


@pytest.mark.parametrize("start", ["", "export ", "set ", "$env:"])
def test_a_file_of_variables_is_a_command(start):
    (found,) = read_script(f"\n{start}LLAMA_ARG_CTX_SIZE=8192")
    assert (found.environment, found.line) == ({"LLAMA_ARG_CTX_SIZE": "8192"}, 2)


def test_each_command_has_its_own_line_and_environment():
    first, second = read_script(
        "LLAMA_ARG_THREADS=3\nexport LLAMA_ARG_CTX_SIZE=1\n"
        "LLAMA_ARG_BATCH=2 llama-server &\nllama-server --version\n\nllama-cli -t 1"
    )
    assert (first.line, second.line, second.program) == (3, 6, "llama-cli")
    assert first.environment == {"LLAMA_ARG_CTX_SIZE": "1", "LLAMA_ARG_BATCH": "2"}
    assert second.environment == {"LLAMA_ARG_CTX_SIZE": "1"}


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("llama-server -t $(touch FILE)", ".sh"),
        ('T=`touch FILE`\nllama-server -t "$T"', ".sh"),
        ("llama-server -t ${T:-$(touch FILE; echo $(id))}", ".sh"),
        ("T=$T$T\nllama-server -t $T", ".sh"),
        ("T=x\n" + "T=$T$T$T\n" * 3000 + "llama-server -t $T", ".sh"),
        ("T=(x)\n" + 'T+=("${T[@]}")\n' * 3000 + "llama-server -t $T", ".sh"),
        ("llama-server -t " + "${T:-" * 3000 + "}" * 3000, ".sh"),
        ("set T=%T%\nllama-server -t %T%", ".bat"),
        ("set T=x\n" + "set T=%T%%T%\n" * 3000 + "llama-server -t %T%", ".bat"),
        ('$T = "$(New-Item FILE)"\nllama-server -t $T', ".ps1"),
        ("$T = New-Item FILE\nllama-server -t $T", ".ps1"),
        ("llama-server -t " + "(" * 3000, ".ps1"),
        ("macros:\n a: ${a}${a}${a}${a}\nmodels:\n m:\n  cmd: llama-server -t ${a}", ".yaml"),
        (
            "x: !!python/object/apply:open [FILE, w]\nmodels: {m: {cmd: 'llama-server -t ${a}'}}",
            ".yml",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_is_run_and_reading_ends_at_once(tmp_path, monkeypatch, script, ending):
    monkeypatch.chdir(tmp_path)
    began = time.process_time()
    (found,) = read_script(script, ending)
    assert time.process_time() - began < 3
    assert UNKNOWN in found.words[1]
    assert list(tmp_path.iterdir()) == []


VALUES = st.text(" aZ9模_-./\\:=,'\"%$`^&|<>()[]{}!#;*?~@\u2019\u201c", min_size=1, max_size=12)


@settings(max_examples=300)
@given(st.sampled_from(list(WRITERS)), st.lists(VALUES, min_size=1, max_size=3), st.booleans())
def test_whatever_is_written_reads_back(form, values, named):
    flags = list(map(Flag, ("--model", "--alias", "--tags"), values))
    try:
        script = write_script(form, "llama-server", "model", flags)
    except BadInput:
        return
    text = script.replace("\r\n", "\n").removeprefix("\ufeff")
    (found,) = read_script(text, ENDINGS[form] if named else "")
    assert list(found.words[2 if form == "llama-swap" else 0 :]) == flatten(flags)


@given(st.lists(VALUES, max_size=4))
def test_sh_words_agree_with_the_standard_library(values):
    line = f"llama-server -a {shlex.join(values)} {json.dumps('x y')}"
    assert list(read_script(line, ".sh")[0].words) == shlex.split(line)[1:]


PIECES = [
    *"\n \\^`'\"$%(){}[]#;&|<>=@,!:-",
    *("llama-server ", "-c ", "set ", "export ", "A", "$A", "${", "$(", "<#", "<<", "```\n"),
    *("docker run ", "if ", "models:\n", "  cmd: ", "Start-Process ", "cd ", "bash "),
    *("then ", "fi", "else ", "case $A in ", "for A in 1 ", "do ", "[ ", "[[ ", "f() ", "f ", "&&"),
    *("goto A", ":A\n", "call :A", "switch ", "function f", "param(", "foreach (", "@{", " -eq "),
]


@settings(max_examples=600)
@given(
    st.sampled_from(["", "llama-server "]),
    st.lists(st.sampled_from(PIECES), max_size=24),
    st.sampled_from(["", *ENDINGS.values()]),
)
def test_any_text_is_read_or_refused_and_no_flag_is_invented(start, rest, ending):
    pieces = [start, *rest]
    text = "".join(pieces)
    try:
        found = read_script(text, ending)
    except BadInput:
        return
    assert all(1 <= each.line <= text.count("\n") + 1 for each in found)
    # Quotes and variables can join the text's words into a flag, but nothing can add a word.
    written = {word for piece in pieces for word in re.findall("[A-Za-z]+", piece)}
    joined = re.compile(f"({'|'.join(['-', *written])})+", re.IGNORECASE)
    flags = [word for each in found for word in each.words if re.fullmatch("-[-A-Za-z]+", word)]
    assert all(joined.fullmatch(flag) for flag in flags)


def test_llama_swaps_command_may_have_both_kinds_of_quotes():
    command = r"""llama-server -a 'a b' --chat-template-kwargs "{\"a\": \"it's\"}" -t 1"""
    (found,) = read_script(f"models:\n  m:\n    cmd: |\n      {command}\n", ".yaml")
    assert found.words == ("-a", "a b", "--chat-template-kwargs", """{"a": "it's"}""", "-t", "1")
