"""The build hook, through a real wheel build."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not shutil.which("uv"), reason="builds with uv")
@pytest.mark.parametrize("compiler", [None, "no-such-compiler"])
def test_a_wheel_has_the_pager_if_it_compiles_and_is_built_either_way(tmp_path, compiler):
    environment = os.environ | ({"CXX": compiler} if compiler else {})
    subprocess.run(["uv", "build", "--out-dir", tmp_path, ROOT], env=environment, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    libraries = [name for name in zipfile.ZipFile(wheel).namelist() if "libtightfit_pager" in name]
    assert len(libraries) == (0 if compiler else 1)
    assert wheel.name.endswith("-any.whl") == bool(compiler)
