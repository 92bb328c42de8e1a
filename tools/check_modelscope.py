"""Check that ModelScope's own client downloads from the loopback hub that the tests use.

    uv run python tools/check_modelscope.py OTHER_VENV/bin/python

That Python needs the `modelscope` package. The client is given only loopback addresses.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hub import MODELSCOPE_TOKEN, checkpoint, gguf_bytes, modelscope_server
from tightfit.units import MiB

FILES = {"Q4_0/模型 a+b.gguf": gguf_bytes(size=8 * MiB), **checkpoint()}
CLIENT = (
    "import sys; from modelscope import snapshot_download; "
    "snapshot_download('org/repo', local_dir=sys.argv[1])"
)
CASES = {
    "a plain download": ({}, "", True),
    "a dropped connection": ({"cut_after": 5 * MiB}, "", True),
    "a private repository with its token": ({"private": {"org/repo"}}, MODELSCOPE_TOKEN, True),
    "a private repository without it": ({"private": {"org/repo"}}, "", False),
    "a damaged file": ({"corrupt": {"model.safetensors"}}, "", False),
}


def arrives(python: str, faults: dict, token: str) -> bool:
    with modelscope_server() as hub, tempfile.TemporaryDirectory() as folder:
        vars(hub).update(faults, repos={"org/repo": FILES})
        environment = os.environ | {
            "MODELSCOPE_ENDPOINT": hub.url,
            "MODELSCOPE_API_TOKEN": token,
            "MODELSCOPE_CACHE": folder,
            "MODELSCOPE_HOME": folder,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",  # or it asks which cloud region it is in
            "NO_PROXY": "127.0.0.1",
        }
        target = Path(folder, "target")
        done = subprocess.run([python, "-c", CLIENT, target], env=environment, capture_output=True)
        print(f"  {hub.sent:,} bytes sent, through {sorted(set(hub.requests))}")
        if not hub.requests:
            sys.exit(done.stderr.decode(errors="replace"))
        return done.returncode == 0 and all(
            (target / name).read_bytes() == content for name, content in FILES.items()
        )


if __name__ == "__main__":
    for case, (faults, token, expected) in CASES.items():
        print(case)
        if arrives(sys.argv[1], faults, token) != expected:
            sys.exit("The client did not do as expected.")
    print("The client did as expected in every case.")
