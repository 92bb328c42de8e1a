import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from support.command import eventually, has_ended
from tightfit.engine.lifeline import spawn_tied

PARENT = """
import contextlib, sys, threading, time
from tightfit.engine import lifeline
cleanup, children = contextlib.ExitStack(), []
def spawn():
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    children.append(getattr(lifeline, sys.argv[1])(sleeper, cleanup))
thread = threading.Thread(target=spawn)
thread.start()
thread.join()
time.sleep(0.3)
print(children[0].pid, flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    "way", ["spawn_tied", *([] if sys.platform == "win32" else ["spawn_with_watchdog"])]
)
def test_a_child_outlives_its_thread_but_not_its_killed_parent(way):
    with subprocess.Popen([sys.executable, "-c", PARENT, way], stdout=subprocess.PIPE) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
            assert not has_ended(child)
        finally:
            parent.kill()
    eventually(lambda: has_ended(child))


def test_ctrl_c_at_the_moment_of_a_start_leaves_no_child(monkeypatch):
    children, popen = [], subprocess.Popen

    def start_and_interrupt(*arguments, **options):
        children.append(popen(*arguments, **options))
        signal.raise_signal(signal.SIGINT)
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt), ExitStack() as cleanup:
            spawn_tied([sys.executable, "-c", "import time; time.sleep(60)"], cleanup)
        assert children[0].returncode is not None
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        children[0].kill()
