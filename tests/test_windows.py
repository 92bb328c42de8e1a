"""The whole product, installed from its wheel into a Windows Python, under Wine."""

import json
import os
import re
import select
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from support.command import eventually
from support.hub import gguf_bytes, running_hub, split_gguf
from support.kernels import check_arithmetic
from support.loopback import QuietHandler
from support.native import MINGW, missing, need
from support.other_tools import User, write
from support.releases import running_publisher, zipped
from support.talk import FROM_DISK, Talk, once_saved, warnings, words
from support.wine import finished, installed_on_windows
from tightfit.files import web

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="runs under Wine"),
]

# With a second thread, OpenMP's barriers crawl under Wine on a busy machine.
SMALL = (*FROM_DISK, "--threads", "1", "--threads-batch", "1")
GREEDY = ("-n", "12", "--temp", "0", "--json")
PROMPT = list(range(300, 340))
# A pipe of Windows's own, which stays silent until `run` says that it is waiting.
SLOW_PIPE = """
import subprocess, sys
run = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stderr=subprocess.PIPE)
assert b"Waiting for text" in run.stderr.readline()
print(run.communicate("暗号是鹈鹕。".encode("gbk"))[1])
"""
PROGRAMS = {
    "crashing": "int main() { *(volatile int *)0 = 0; }",
    "blocked": "int main() { return 0xC0E90002; }",
    "incomplete": 'extern "C" int absent(); int main() { return absent(); }',
}
# A file that Python has open can be neither renamed nor removed. It is let go at the third pause.
SCANNER = """
import pathlib, time
from tightfit import file_ops
def held(path):
    path.write_text("new")
    scanner, pauses = path.open(), []
    time.sleep = lambda _: pauses.append(1) or len(pauses) == 3 and scanner.close()
    return pauses
folder = pathlib.Path("scanned")
folder.mkdir()
pauses = held(folder / "a")
file_ops.rename(folder / "a", folder / "b")
assert len(pauses) == 3 and (folder / "b").read_text() == "new"
for remove, path in (file_ops.remove, folder / "b"), (file_ops.discard_folder, folder):
    pauses = held(folder / "b")
    remove(path)
    assert len(pauses) == 3 and not path.exists()
"""
HOLDING = """
import sys
from tightfit import cli, file_ops
file_ops.RENAME_SECONDS, held = 0, open(sys.argv[1])
sys.argv[1:] = "models", "remove", "own", "--yes"
cli.main()
"""
TRUST = """
import ctypes, ssl, sys
crypt, der = ctypes.WinDLL("crypt32"), ssl.PEM_cert_to_DER_cert(open(sys.argv[1]).read())
crypt.CertOpenStore.restype = ctypes.c_void_p
system_store, of_the_machine, replacing = ctypes.c_void_p(10), 0x20000, 3
store = ctypes.c_void_p(crypt.CertOpenStore(system_store, 0, None, of_the_machine, "Root"))
assert crypt.CertAddEncodedCertificateToStore(store, 1, der, len(der), replacing, None)
crypt.CertCloseStore(store, 0)
"""
ERROR_MODE = """
import atexit, ctypes
from tightfit.cli import main
ctypes.windll.kernel32.SetErrorMode(0)
atexit.register(lambda: print(ctypes.windll.kernel32.GetErrorMode()))
main()
"""


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with installed_on_windows(tmp_path_factory.mktemp("windows")) as windows:
        yield windows


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("TIGHTFIT_HOME", str(tmp_path / "张 伟"))
    return tmp_path / "张 伟"


@pytest.fixture
def server_exe():
    return Path(os.environ.get("TIGHTFIT_TEST_WINDOWS_SERVER") or missing("llama-server.exe"))


@pytest.fixture
def publisher(monkeypatch, home):
    with running_publisher(monkeypatch, home) as publisher:
        monkeypatch.setitem(web.OFFICIAL, "TIGHTFIT_GITHUB", f"{publisher.url}/github")
        yield publisher


def publish(publisher, *files):
    archive = zipped({path.name: path.read_bytes() for path in files})
    publisher.release("b1", {"llama-b1-bin-win-cpu-x64.zip": archive})


def broken_server(folder, kind):
    need(MINGW)
    (folder / "main.cpp").write_text(PROGRAMS[kind], encoding="utf-8")
    (folder / "gone.cpp").write_text('extern "C" int absent() { return 0; }', encoding="utf-8")
    for arguments in ("-shared gone.cpp -o gone.dll", "main.cpp gone.dll -o llama-server.exe"):
        subprocess.run([MINGW, *arguments.split()], cwd=folder, check=True)
    (folder / "gone.dll").unlink()
    return folder / "llama-server.exe"


@contextmanager
def listening(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def end_during_an_answer(server, way, home):
    request = {"messages": [{"role": "user", "content": words(1, 600)}], "ignore_eos": True}
    with server.http.stream(
        "POST", "/v1/chat/completions", json=request | {"stream": True}
    ) as sent:
        chunks = sent.iter_lines()
        assert any(line.startswith("data:") for line in chunks)
        assert not list(home.glob("conversations/*.state"))
        finished(server.process, way, status=130 if way == "ctrl-c" else None)
    assert list(home.glob("conversations/*.state"))


def test_run_answers_on_a_real_model(windows, smollm):
    question = "What is the capital of France?"
    done = windows.run(windows.tightfit, "run", smollm, question, *SMALL, *GREEDY)
    assert "Paris" in json.loads(done.stdout)["content"]


def test_run_waits_for_a_pipe_and_finds_a_server(windows, dense, fresh_home):
    command = (windows.tightfit, "run", dense, "Who?", "-n", "1")
    with windows.serving(dense, *SMALL) as server:
        assert "Using the server" in windows.run(windows.python, "-c", SLOW_PIPE, *command).stdout
        assert server.status()["requests"][0]["title"] == "暗号是鹈鹕。 Who?"


def test_doctor_finds_a_working_engine(windows):
    report = json.loads(windows.run(windows.tightfit, "doctor", "--json").stdout)
    assert report["machine"]["os"] == "windows"
    assert report["engine"].startswith("embedded (xllamacpp")
    assert not [each for each in report["findings"] if each["severity"] == "error"]


def test_a_conversation_outlives_its_engine_and_its_server(windows, tiny, home):
    talk = Talk()
    with windows.serving(tiny, *SMALL) as server:
        talk.say(server, words(1, 1000))
        once_saved(server, talk)
        expected = talk.copy().say(server, "And then?")
        pid = server.status()["engine"]["pid"]
        windows.run("taskkill", "/F", "/PID", pid)
        eventually(lambda: "Starting the engine again" in warnings(server), 120)
        after_crash = talk.copy().say(server, "And then?")
        assert server.status()["engine"]["pid"] != pid
        finished(server.process, "kill", status=None)
    with windows.serving(tiny, *SMALL) as server:
        after_kill = talk.copy().say(server, "And then?")
        assert server.status()["requests"][0]["restored"]
    for answer in (after_crash, after_kill):
        assert answer["message"] == expected["message"]
        # This model cannot rewind, so that needs the checkpoints from under the Chinese path.
        assert answer["cache_n"] >= 0.99 * talk.length
    assert list(home.glob("conversations/*.state"))


@pytest.mark.parametrize("way", ["ctrl-c", "close", "log off"])
def test_an_answer_under_way_is_saved(windows, silent, home, way):
    with windows.serving(silent, *SMALL) as server:
        end_during_an_answer(server, way, home)


def test_ctrl_c_ends_a_wait_for_a_silent_server(windows):
    asked, done = threading.Event(), threading.Event()

    class Handler(QuietHandler):
        def do_GET(self):
            self._answer(200, b'{"data": [{"id": "model"}]}')

        def do_POST(self):
            asked.set()
            done.wait()

    with (
        listening(Handler) as port,
        windows.in_console("bench", "--url", f"127.0.0.1:{port}") as process,
    ):
        try:
            assert asked.wait(120)
            finished(process, "ctrl-c", status=130)
        finally:
            done.set()


def test_the_pager_and_the_operators_work_in_llama_server(windows, server_exe, merged, home):
    def answer(server):
        body = server.complete(PROMPT, n_predict=6, n_probs=3).raise_for_status().json()
        assert len(body["tokens"]) == 6
        check_arithmetic(server, "--kernels")
        return body["tokens"], body["completion_probabilities"]

    flags = (merged, *SMALL, "--engine", server_exe, "--no-repack")
    with windows.serving(*flags, "--no-pager") as resident:
        expected = answer(resident)
    with windows.serving(*flags, "--expert-cache", "1M") as paged:
        assert answer(paged) == expected
        assert paged.status()["pager"]["evictions"] > 50
        end_during_an_answer(paged, "close", home)


def test_run_offers_the_engine_that_a_model_needs(windows, publisher, server_exe, merged, home):
    publish(publisher, server_exe, *server_exe.parent.glob("*.dll"))
    ours, theirs = os.openpty()
    command = (windows.tightfit, "run", merged, "Hello", *SMALL, *GREEDY, "--expert-cache", "1M")
    with windows.start(*command, streams=theirs) as process:
        os.close(theirs)
        shown = bytearray()

        def screen():
            """Returns the letters alone, since the console wraps lines and moves the cursor."""
            with suppress(OSError):  # the terminal closes just before the process ends
                while select.select([ours], [], [], 0)[0] and (more := os.read(ours, 4096)):
                    shown.extend(more)
            return re.sub(rb"\x1b\[[?\d;]*\w|\s", b"", shown)

        try:
            eventually(lambda: b"Downloaditnow?[Y/n]" in screen(), 120)
            os.write(ours, b"y\r")
            eventually(lambda: screen() and process.poll() is not None, 180)
            assert b"pageron" in screen() and b"pageroff" not in screen()
        finally:
            process.kill()
            os.close(ours)
            print(shown.decode(errors="replace"))
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("crashing", "old Visual C++ runtime"),
        ("incomplete", "DLL that the engine needs is missing"),
    ],
)
def test_a_server_that_cannot_start_is_explained(windows, tmp_path, kind, cause):
    program = broken_server(tmp_path, kind)
    assert cause in windows.run(windows.tightfit, "engine", "--engine", program, status=1).stderr


def test_nobody_is_told_to_install_a_blocked_engine_again(windows, publisher, tiny, tmp_path):
    publish(publisher, broken_server(tmp_path, "blocked"))
    for arguments, status in (("engine", "install"), 1), (("plan", tiny), 0), (("doctor",), 1):
        done = windows.run(windows.tightfit, *arguments, status=status)
        said = " ".join((done.stdout + done.stderr).split())
        assert "Turn Smart App Control off" in said
        assert "engine install" not in said


def test_no_error_waits_for_a_click(windows):
    mode = windows.run(windows.python, "-c", ERROR_MODE, "--version").stdout.split()[-1]
    assert int(mode) == 0x8003  # which children inherit, on Windows


def test_renames_and_removals_wait_for_a_virus_scanner(windows):
    windows.run(windows.python, "-c", SCANNER)


def test_downloads_trust_the_certificates_of_windows(windows, tmp_path):
    need("openssl")
    making = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out root -subj /CN=scanner"
    making += " -addext subjectAltName=DNS:localhost"
    subprocess.run(making.split(), cwd=tmp_path, check=True, capture_output=True)
    tls, asked = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(tmp_path / "root", tmp_path / "key")

    class Handler(QuietHandler):
        def do_GET(self):
            asked.append(self.path.split("/")[1])
            self._answer(404)

    with listening(Handler, tls) as port:
        url = f"https://localhost:{port}"
        sites = {"TIGHTFIT_GITHUB_API": url, "HF_ENDPOINT": url, "NO_PROXY": "localhost"}
        refused = windows.run(windows.tightfit, "engine", "install", status=1, **sites)
        assert "certificate" in refused.stderr.lower() and not asked
        windows.run(windows.python, "-c", TRUST, tmp_path / "root")
        for arguments in ("engine", "install"), ("pull", "owner/model"):
            windows.run(windows.tightfit, *arguments, status=None, **sites)
    assert set(asked) == {"repos", "api"}


def test_other_tools_folders_are_found_and_an_open_model_is_not_removed(windows, home, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "LLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.delenv(name, raising=False)
    (profile,) = set((windows.folder / "wine/drive_c/users").glob("*/AppData/Local"))
    user, weights = User(profile.parents[1]), gguf_bytes()
    user.hugging_face("a/cached", {"Q8_0/m.gguf": weights}, links=False)
    write(profile / "llama.cpp/a_flat-GGUF_m-Q4_0.gguf", weights)
    user.lm_studio("a/studio", {"m.gguf": weights})
    user.ollama("qwen3/8b", model=weights)
    with running_hub(monkeypatch, home, modelscope=True) as hub:
        hub.repos["a/own"] = split_gguf("m-Q2_K", 2)
        windows.run(windows.tightfit, "pull", "ms://a/own")
    listing = windows.run(windows.tightfit, "models", "--json", TIGHTFIT_OWN_MODELS_ONLY="0")
    assert [each["name"] for each in json.loads(listing.stdout)["models"]] == [
        *("ms://a/own:Q2_K", "a/cached:Q8_0", "a/flat-GGUF:Q4_0", "a/studio", "qwen3:8b")
    ]
    shards = sorted(home.rglob("*.gguf"))
    refusal = windows.run(windows.python, "-c", HOLDING, shards[1], status=1)
    assert "Stop any program" in refusal.stderr
    assert sorted(home.rglob("*.gguf")) == shards
    assert "freed 128 KiB" in windows.run(windows.tightfit, "models", "remove", "own", "-y").stderr
    assert list((home / "models").iterdir()) == []
