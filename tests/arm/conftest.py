"""Python for aarch64 under qemu-user. ARM_ROOT names a folder that `tests/support/make_arm_root.sh` has filled."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from sessionstore.engine.kernels import library
from sessionstore.engine.kernels.target import Target
from tests.support import cpus  # noqa: F401 - It starts LLVM's other targets.

_WHERE_KERNELS_GO = """
from sessionstore.engine.kernels import library, target
answer = target.host(), str(library.cached_at(target.host()))
"""


class Board:
    def __init__(self, cpu):
        self.cpu, self._root = cpu, Path(os.environ["ARM_ROOT"])
        fields, path = self.run(_WHERE_KERNELS_GO)
        self.target = Target(*fields)
        library.compile_into(Path(path), self.target)  # Under emulation this would take nine minutes.

    def run(self, program, *arguments):
        """Gives what the program calls `answer`."""
        ending = "\nimport json, sys; assert 'numba' not in sys.modules; print(json.dumps(answer))"
        emulator = ["qemu-aarch64", "-cpu", self.cpu, "-L", self._root, self._root / "usr/bin/python3"]
        environment = os.environ | {"PYTHONPATH": f"{self._root / 'wheels'}:{Path(__file__).parents[2]}"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [*emulator, "-P", "-c", program + ending, *arguments]
        return json.loads(subprocess.check_output(list(map(str, command)), env=environment))


@pytest.fixture(scope="session", params=["cortex-a76", "cortex-a53"])
def board(request, cached_kernels):
    if "ARM_ROOT" not in os.environ:
        pytest.skip("ARM_ROOT is not set")
    return Board(request.param)
