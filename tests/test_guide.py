"""The guide to adding an op works, when it is followed to the letter in a copy of the project."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import absent_gpu

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/contributing/adding-an-op.md").read_text("utf-8")

pytestmark = [pytest.mark.one_jax, absent_gpu.needs_interpreter]


def apply(heading, code, project):
    name, _, instruction = heading.partition(": ")
    path = project / name
    if not instruction:
        path.parent.mkdir(exist_ok=True)
        path.write_text(code)
    elif instruction == "add this to CASES":
        path.write_text(path.read_text().replace("\nCASES = [", f"\nCASES = [{code},"))
    else:
        assert instruction == "add this import, and the name to __all__"
        addition = f'{code}\n__all__ = ["{code.split()[-1]}",'
        path.write_text(path.read_text().replace("__all__ = [", addition))


def test_the_guide_adds_an_op_with_a_kernel(tmp_path):
    for folder in ("jaxops", "pallas_kernels", "tests", "scripts", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for heading, code in re.findall(r"```python\n# (.*?)\n(.*?)```", GUIDE, re.DOTALL):
        apply(heading, code, tmp_path)

    def run(command):
        arguments = [sys.executable, *shlex.split(command)[1:]]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (commands,) = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    checked, tested, _ = map(run, commands.splitlines())
    assert re.search(r"[1-9]\d* ok, 0 declined, 0 failed", checked)
    assert int(re.search(r"(\d+) passed", tested)[1]) >= 12
    assert "### l2_normalize" in (tmp_path / "docs/api.md").read_text("utf-8")
