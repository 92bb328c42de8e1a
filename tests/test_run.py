import json
import os
import re
import select
import shlex
import subprocess
import sys

import httpx2
import pytest

from conftest import GRANITE
from support import models
from support.command import TIGHTFIT, posix_signals, serving, tightfit
from support.talk import bitmap, kill_everything, words
from tightfit.conversations.store import Store, default_folder
from tightfit.errors import TightfitError
from tightfit.goal import Goal
from tightfit.model.model import load_model
from tightfit.runtime.loader import Loader
from tightfit.terminal import piped
from tightfit.terminal.connection import Connection, find_server

BRIEF = ("--temp", "0", "-n", "16", "-t", "1", "--json")
NOTE = "会议记录\nThe meeting is on Monday.\nThe code word is PELICAN.\n请保密。\n"


def run(*arguments, piped=b"", status=0):
    """Return the answers, and what was said beside them."""
    command = [*TIGHTFIT, "run", *map(str, arguments), *BRIEF]
    done = subprocess.run(command, input=piped, capture_output=True)
    said = done.stderr.decode()
    assert (done.returncode, "Traceback" in said) == (status, False), said
    return [json.loads(line) for line in done.stdout.splitlines()], said


def last_chat(home):
    (path,) = home.glob("conversations/chats/*.json")
    return json.loads(path.read_bytes())


def questions(home):
    return [each["content"] for each in last_chat(home)["messages"] if each["role"] == "user"]


def reuse(answer):
    reused, computed = answer["timings"]["cache_n"], answer["timings"]["prompt_n"]
    return reused / (reused + computed)


def test_the_readmes_command(granite, private_home, tmp_path):
    done = tightfit(
        "run",
        GRANITE,
        "What is the capital of France?",
        "--temp",
        "0",
        "-n",
        "30",
        env=private_home | {"TIGHTFIT_CONVERSATIONS_DIR": str(tmp_path)},
    )
    assert done.returncode == 0
    assert "Paris" in done.stdout
    assert "tokens of context" in done.stderr
    assert "tokens of context" not in done.stdout


def test_a_chat_remembers_until_it_is_cleared(granite):
    question = "What is my name? Answer in one word.\n"
    lines = f"My name is Ingrid. Just say OK.\n{question}/clear\n{question}/exit\nnot read\n"
    done = tightfit("run", granite, "--context", "1k", "--temp", "0", "-n", "12", input=lines)
    _, remembered, forgotten = done.stdout.splitlines()
    assert "Ingrid" in remembered
    assert "Ingrid" not in forgotten


def test_thinking_goes_to_stderr(tiny):
    done = tightfit("run", tiny, "Hi", "-n", "8")
    assert (done.returncode, len(done.stdout.split())) == (0, 4)
    assert re.search(r"w\d+ w\d+", done.stderr)
    assert "cut short: it reached -n" in done.stderr
    assert "cut short: the context is full" in tightfit("run", tiny, "Hi", "-c", "256").stderr


def test_json(tiny):
    answer = json.loads(tightfit("run", tiny, "Hi", "-n", "8", "--json").stdout)
    assert (len(answer["content"].split()), answer["finish_reason"]) == (4, "length")
    assert len(answer["reasoning_content"].split()) == 3  # and </think>
    assert answer["timings"]["predicted_n"] == 8


def test_a_piped_prompt_is_utf8_whatever_the_locale(tiny):
    def prompt_tokens(text):
        legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}
        done = tightfit("run", tiny, "-", "-n", "1", input=text, env=legacy)
        return int(re.search(r"(\d+) prompt tokens", done.stderr)[1])

    assert prompt_tokens("a\n你好") - prompt_tokens("a") == 7  # the stand-in has a token a byte


def test_an_overlong_prompt_is_refused_not_cut(tiny):
    done = tightfit("run", tiny, "x" * 2000, "--context", "1k")
    assert done.returncode == 2
    assert re.search(r"has 2,0\d\d tokens and the context holds 1,024", done.stderr)


def test_granite_answers_from_a_piped_note_in_any_encoding(granite, fresh_home):
    question = "What is the code word?"
    for encoding in ("utf-8", "gbk", "utf-16"):
        (answer,), _ = run(granite, question, "--context", "1k", piped=NOTE.encode(encoding))
        assert "PELICAN" in answer["content"]
        assert questions(fresh_home) == [f"{NOTE}\n{question}"]


@pytest.mark.slow
def test_granite_does_not_read_a_long_file_again(granite, fresh_home, tmp_path):
    days = "".join(f"On day {day} the crew moved {day * 7} boxes.\n" for day in range(1, 235))
    (log := tmp_path / "log.txt").write_text(f"{days}{NOTE}", encoding="gbk")
    (first,), _ = run(granite, "When is the meeting?", "-f", log, "--context", "5k")
    (second,), _ = run(granite, "What is the code word?", "-f", log, "--context", "5k")
    assert first["timings"]["prompt_n"] > 4000
    assert "PELICAN" in second["content"]
    assert reuse(second) > 0.9


@pytest.mark.parametrize("engine", ["embedded", "llama_server"])
def test_nor_does_a_model_that_cannot_go_back(tiny, fresh_home, request, engine):
    """Build 9222 saves no checkpoints, and the engines' own lie 512 tokens before the end."""
    engine = engine if engine == "embedded" else request.getfixturevalue(engine)
    flags, document = ("--context", "5k", "--engine", engine, "--vram", "0"), words(1, 4000)
    run(tiny, "What is it about?", *flags, piped=document.encode())
    (second,), _ = run(tiny, "Who wrote it?", *flags, piped=document.encode())
    assert second["timings"]["cache_n"] >= 4000
    assert reuse(second) > 0.9
    assert tightfit("conversations", "remove", "--all").returncode == 0
    assert not list(fresh_home.glob("conversations/chats/*"))


@pytest.fixture(scope="module")
def shared_server(dense, tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    projector = models.projector(home / "mmproj.gguf", 128)
    flags = ("--context", "2k", "-t", "1", "--top-k", "5", "--mmproj", projector)
    with serving(dense, *flags, env=os.environ | {"TIGHTFIT_HOME": str(home)}) as server:
        yield server, home


@pytest.fixture
def server(shared_server, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_HOME", str(shared_server[1]))
    return shared_server[0]


@pytest.fixture
def home(shared_server, server):
    return shared_server[1]


def test_a_running_server_answers_with_the_flags_of_both(server, dense):
    (answer,), said = run(dense, "-p", "Hello there", "--context", "1k", "--seed", "3")
    assert f"Using the server at {server.url}, which runs with " in said
    assert ("--top-k 5" in said, "tokens of context" in said) == (True, False)
    assert answer["timings"]["predicted_n"] == 16
    assert server.status()["requests"][0]["title"] == "Hello there"
    _, said = run(dense, "x" * 3000, status=2)
    assert "holds 2,048. Shorten it, or start the server with a larger --context" in said


def test_flags_that_the_server_does_not_meet_get_an_engine_of_their_own(server, dense):
    before = server.status()["requests"]
    _, said = run(dense, "Hi", "-ub", "64", "-ctv", "f16", "--no-conversations")
    assert "not started with --ubatch-size 64 --no-conversations." in said
    assert "tokens of context" in said
    assert server.status()["requests"] == before


def test_files_a_pipe_and_a_system_prompt_join_and_the_chat_goes_on(home, dense, tmp_path):
    (a := tmp_path / "a.txt").write_text("José\r\n", encoding="cp1252", newline="")
    run(dense, "Who?", "-f", a, "-sys", "Be brief.", piped="Müller\n".encode("utf-16"))
    run(dense, "-", "--continue", piped=b"one\ntwo")
    assert questions(home) == [f"[{a}]\nJosé\n\n[Standard input]\nMüller\n\nWho?", "one\ntwo"]
    assert (last_chat(home)["format"], last_chat(home)["system"]) == (1, "Be brief.")


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
def test_without_a_prompt_each_piped_line_is_a_turn_as_released(home, dense, encoding):
    answers, said = run(dense, piped="早上好\r\n\r\nIs it Monday?".encode(encoding))
    assert (len(answers), questions(home)) == (2, ["早上好", "Is it Monday?"])
    assert said.count("With the prompt `-`, all of it is one") == 1


def test_a_program_gets_an_answer_before_it_writes_the_next_line(home, dense):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*TIGHTFIT, "run", dense, *BRIEF], bufsize=0, **pipes) as process:
        for line in b"one\n", b"two\n":
            process.stdin.write(line)
            assert json.loads(process.stdout.readline())["finish_reason"] == "length"
    assert (process.returncode, questions(home)) == (0, ["one", "two"])


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting and /dev/stdin")
def test_a_file_arrives_once_however_it_is_named(home, dense, tmp_path):
    (path := tmp_path / "Ann's note.txt").write_text("Plum", encoding="utf-8")
    spellings = str(path), shlex.quote(str(path)), re.sub(r"([' ])", r"\\\1", str(path))
    run(dense, piped="".join(f"/file {each}\nWhy?\n" for each in spellings).encode())
    assert questions(home) == ["Plum\n\nWhy?"] * 3
    with path.open("rb") as file:
        tightfit("run", dense, "Why?", "-f", "/dev/stdin", *BRIEF, stdin=file)
    assert questions(home) == ["Plum\n\nWhy?"]


def test_an_image_and_a_system_prompt_reach_the_model(server, dense, tmp_path):
    (image := tmp_path / "a.ppm").write_bytes(bitmap(1))
    for flags in (), ("--system", "Be brief."), ("--image", image):
        run(dense, "Look", *flags)
    with_image, with_system, plain = (e["prompt_tokens"] for e in server.status()["requests"][:3])
    assert min(with_image, with_system - len("Be brief.")) > plain


def test_a_server_that_is_still_loading_is_waited_for(server, dense, monkeypatch):
    statuses = [{"state": "loading", "models": []}, server.status()]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=statuses.pop(0)))
    client = httpx2.Client(base_url=server.url, transport=transport)
    monkeypatch.setattr(Connection, "client", lambda _: client)
    loader, said = Loader(load_model(dense), Goal(), store=Store(default_folder())), []
    assert find_server(loader, (), False, said.append).context == 2048
    assert [line.split()[0] for line in said] == ["Waiting", "Using"]


def test_what_is_no_image_is_refused(server, dense):
    assert "image" in run(dense, "Look", "--image", __file__, status=2)[1].partition("Error:")[2]


def test_a_key_is_asked_for_and_a_killed_server_is_forgotten(tiny, fresh_home):
    with serving(tiny, "--api-key", "sesame", "-t", "1", "--reasoning", "off") as server:
        (record,) = fresh_home.glob("servers/*.json")
        assert b"sesame" not in record.read_bytes()
        (answer,), said = run(tiny, "Hi", "--api-key", "sesame", "--reasoning", "on")
        assert ("Using the server" in said, bool(answer["reasoning_content"])) == (True, True)
        assert "it needs its key, in --api-key or TIGHTFIT_API_KEY" in run(tiny, "Hi")[1]
        server.http.headers["x-api-key"] = "sesame"
        kill_everything(server)
    assert "the server" not in run(tiny, "Hi")[1]
    assert not list(fresh_home.glob("servers/*"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Hi", "-f", "missing.txt"), "Cannot read missing.txt"),
        (("Hi", "-f", "~$draft.txt"), "Cannot read ~$draft.txt"),
        (("Hi", "-f", sys.executable), "is not a text file"),
        (("Hi", "-f", "-"), "Standard input is empty"),
        (("Hi", "--continue"), "No chat with this model is saved"),
        (("Hi", "--image", __file__), "runs without vision"),
    ],
)
def test_bad_input_is_refused_before_a_load(dense, fresh_home, arguments, cause):
    _, said = run(dense, *arguments, status=2)
    assert (cause in said, "tokens of context" in said) == (True, False)


def test_run_does_not_shrink_a_folder_that_a_server_has_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(store := Store(tmp_path, quota=10), "totals", lambda: (1, 50))
    store.keep_present_size()
    assert store.quota == 50


@pytest.fixture
def impatient(monkeypatch):
    """Make a pipe's waits end at once, and return a list for what it says."""
    monkeypatch.setattr(piped, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(piped, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(piped, "is_terminal", lambda stream: False)
    return []


def test_a_silent_pipe_is_given_up_and_late_text_is_an_error(impatient, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading, encoding="utf-8") as stdin, os.fdopen(writing, "wb", 0) as other_end:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe = piped.Pipe(impatient.append, is_forbidden=False)
        assert (pipe.read_if_meant(), "`-f -`" in impatient[-1]) == ("", True)
        pipe.check_nothing_came_late()
        other_end.write(b"late")
        with pytest.raises(TightfitError, match="too late"):
            pipe.check_nothing_came_late()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux shows who writes to a pipe")
def test_a_slow_program_in_a_pipeline_is_waited_for(impatient, monkeypatch):
    slow = ["sh", "-c", "read go; sleep 0.2; echo slow"]
    with subprocess.Popen(slow, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        monkeypatch.setattr(sys, "stdin", other.stdout)
        assert piped.Pipe(lambda _: other.stdin.close(), False).read_if_meant() == "slow\n"


def test_the_file_of_a_shell_loop_is_left_alone(impatient, monkeypatch, tmp_path):
    (path := tmp_path / "questions.txt").write_bytes(b"one\ntwo\n")
    with path.open(encoding="utf-8") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        os.read(stdin.fileno(), 4)
        assert piped.Pipe(impatient.append, False).read_if_meant() == ""
        assert (stdin.read(), "partly read" in impatient[0]) == ("two\n", True)


@posix_signals
def test_on_a_terminal_a_paste_is_one_turn(home, dense):
    ours, theirs = os.openpty()
    command, shown = [*TIGHTFIT, "run", dense, "-n", "2"], b""

    def wait_for(text):
        nonlocal shown
        while text.encode() not in shown:
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096)
        shown = shown.partition(text.encode())[2]

    def send(keys, until):
        wait_for("\x1b[?2004h")  # with which the editor asks to have pastes marked
        os.write(ours, keys.encode())
        wait_for(until)

    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **terminal) as process:
        os.close(theirs)
        try:
            send("/help\r", "Alt+Enter")
            send("/hlep\r", "/hlep is not a whole command")
            send("\x1b[200~  def f():\r\r\treturn '你好'\r\x1b[201~\r", "generated")
            for keys in ("not\r\tmarked\r", "a\x1b\rb\r", '"""c\rd"""\r', "\x1b[A\r"):
                send(keys, "generated")
            send("/bye\r", "/bye")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
    pasted = "  def f():\n\n\treturn '你好'"
    assert questions(home) == [pasted, "not\n\tmarked", "a\nb", "c\nd", "c\nd"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("run --conti", "plain,--continue"), ("run m", "file,m"), ("run m -f n", "file,n")],
)
def test_the_shell_completes_flags_and_files(typed, offered):
    asked = {"COMP_WORDS": f"tightfit {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = tightfit(env=os.environ | asked | {"_TIGHTFIT_COMPLETE": "bash_complete"})
    assert done.stdout.split() == [offered]
