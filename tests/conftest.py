import os
import shlex
import signal
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from support import models, native, zig
from support.command import tightfit
from support.native import missing

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MORE_SERVERS = os.environ.get("TIGHTFIT_TEST_MORE_SERVERS", "").split(os.pathsep)

# Shrinking a failing plan can take many minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests too, as CI does")


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if item.get_closest_marker("slow")]
    if not (config.getoption("--slow") or os.environ.get("CI")):
        for item in slow:
            item.add_marker(pytest.mark.skip(reason="slow: runs with --slow, and in CI"))
    # Files with slow tests start first, so that neither process waits long for the other's last.
    first = {item.path for item in slow}
    items.sort(key=lambda item: item.path not in first)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test sees the user's own files. Those of `granite` stay, to be shared with the README."""
    os.environ["TIGHTFIT_OWN_MODELS_ONLY"] = "1"  # nor the models of their other tools
    users_own = dict(os.environ)
    os.environ["TIGHTFIT_HOME"] = str(tmp_path_factory.mktemp("home"))
    return users_own


@pytest.fixture
def fresh_home(monkeypatch, tmp_path):
    """Without the measurements of earlier tests."""
    monkeypatch.setenv("TIGHTFIT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def pulled(name, environment):
    done = tightfit("pull", name, env=environment)
    assert done.returncode == 0, done.stderr
    return Path(done.stdout.strip())


@pytest.fixture(scope="session")
def granite(private_home):
    """A real MoE model, downloaded and converted on the first run."""
    return pulled(GRANITE, private_home)


@pytest.fixture(scope="session")
def smollm(private_home):
    """A real dense model, likewise."""
    return pulled(SMOLLM, private_home)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Every generated model lies under a path with a space and Chinese characters."""
    path = tmp_path_factory.mktemp("models") / "我的 模型"
    path.mkdir()
    return path


@pytest.fixture(scope="session")
def tiny(folder):
    return models.write_standin(folder / "tiny.gguf", "tiny")


@pytest.fixture(scope="session")
def tiny_mtp(folder):
    return models.write_standin(folder / "mtp.gguf", "tiny", "--mtp")


@pytest.fixture(scope="session")
def merged(folder):
    return models.hybrid(folder / "merged.gguf", merged=True)


@pytest.fixture(scope="session")
def split(folder):
    return models.hybrid(folder / "split.gguf", split=True)


@pytest.fixture(scope="session")
def gpt_oss(folder):
    return models.gpt_oss(folder / "gpt-oss.gguf")


@pytest.fixture(scope="session")
def narrow(folder):
    return models.narrow_moe(folder / "narrow-moe.gguf")


@pytest.fixture(scope="session")
def dense(folder):
    return models.dense(folder / "dense.gguf")


@pytest.fixture(scope="session")
def silent(folder):
    return models.dense(folder / "silent.gguf", context=16384, silent=True)


@pytest.fixture(scope="session")
def embedder(folder):
    return models.encoder(folder / "embedder.gguf")


@pytest.fixture(scope="session")
def reranker(folder):
    return models.encoder(folder / "reranker.gguf", ranks=True)


@pytest.fixture(scope="session")
def hollow_35b(folder):
    """The 21 GB stand-in's header. Its weights are a hole, which takes no room on disk."""
    return models.write_standin(folder / "35b.gguf", "qwen35b", "--hollow")


@pytest.fixture(scope="session")
def hollow_27b(folder):
    return models.write_standin(folder / "27b.gguf", "qwen27b", "--hollow", "--mtp")


@pytest.fixture
def llama_server(monkeypatch):
    """conda-forge's build 9222, with Mesa's software Vulkan device as a real second device."""
    if "TIGHTFIT_TEST_SERVER" not in os.environ:
        missing("the engine in TIGHTFIT_TEST_SERVER")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    return os.environ["TIGHTFIT_TEST_SERVER"]


@pytest.fixture
def uploading_server(llama_server, monkeypatch):
    """The same on conda-forge's Mesa 26. Debian's Mesa 22 crashes on some uploads of experts."""
    driver = os.environ.get("TIGHTFIT_TEST_VULKAN_DRIVER") or missing("TIGHTFIT_TEST_VULKAN_DRIVER")
    monkeypatch.setenv("VK_DRIVER_FILES", driver)
    return llama_server


@pytest.fixture(params=MORE_SERVERS, ids=lambda path: "/".join(Path(path).parts[-3:-1]))
def further_server(request):
    """Each llama-server in TIGHTFIT_TEST_MORE_SERVERS. In CI that is December 2026's."""
    return request.param or missing("an engine in TIGHTFIT_TEST_MORE_SERVERS")


@pytest.fixture(params=["embedded", "TIGHTFIT_TEST_SERVER", "TIGHTFIT_TEST_MORE_SERVERS"])
def each_engine(request):
    """The embedded engine, build 9222 without its Vulkan device, and the December build."""
    if request.param == "embedded":
        return "embedded"
    return os.environ.get(request.param, "").split(os.pathsep)[0] or missing(request.param)


@pytest.fixture(scope="session")
def wine(tmp_path_factory):
    """The start of a command that runs a Windows program."""
    with native.wine(tmp_path_factory.mktemp("wine")) as command:
        yield command


@pytest.fixture(scope="session")
def windows_server(wine, tmp_path_factory):
    """An --engine that runs the llama-server for Windows under Wine, with the DLL from Zig."""
    server = os.environ.get("TIGHTFIT_TEST_WINDOWS_SERVER") or missing("a llama-server.exe")
    library = shlex.quote(f"Z:{zig.windows_library()}")
    return native.launcher(
        tmp_path_factory.mktemp("windows"),
        f'[ -z "$GGML_BACKEND_PATH" ] || export GGML_BACKEND_PATH={library}',
        f'LC_ALL=C.UTF-8 exec {shlex.join([*wine, server])} "$@"',
    )


@pytest.fixture(scope="session")
def templates():
    """The folder of real models' chat templates, from llama.cpp's source of December 2026."""
    return Path(os.environ.get("TIGHTFIT_TEST_TEMPLATES") or missing("TIGHTFIT_TEST_TEMPLATES"))
