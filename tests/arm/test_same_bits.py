"""An ARM board computes what this machine does. Emulation shows that, and nothing about speed.

These tests need qemu-user, and in $ARM_ROOT a folder that `tests/support/make_arm_root.sh` has filled.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from sessionstore.engine import Engine
from sessionstore.engine.kernels import library
from sessionstore.engine.kernels.target import Target
from tests.support import bits, cpus  # noqa: F401 - Importing cpus starts LLVM's other targets.
from tests.support.models import PROMPT, TINY

pytestmark = pytest.mark.thorough

WHERE_KERNELS_GO = """
from sessionstore.engine.kernels import library, target
answer = target.host(), str(library.cached_at(target.host()))
"""
RESUME = """
import sys
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.models import PROMPT, TINY
store = Store(sys.argv[1])
if sys.argv[2:]:
    store.remote.connect(*sys.argv[2:])
    store.remote.sync()
engine = Engine.load(TINY / "qwen3.5", store=store, weights="int4", kv_type="int8")
result = engine.generate(PROMPT, max_tokens=0)
answer = result.cached_tokens, result.reuse.source, result.prompt_logits.tolist()
"""


class Board:
    def __init__(self, cpu):
        self.cpu, self._root = cpu, Path(os.environ["ARM_ROOT"])
        fields, path = self.run(WHERE_KERNELS_GO)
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


def test_dot_products_are_used_where_the_cpu_has_them(board):
    assert board.target.has("dotprod") == (board.cpu == "cortex-a76")


def test_every_family_gives_the_same_bits(board):
    assert board.run("from tests.support import bits; answer = bits.digests(70)") == bits.digests(70)


def test_a_store_that_was_written_here_resumes_there_and_through_a_remote(board, store, tmp_path):
    engine = Engine.load(TINY / "qwen3.5", store=store, weights="int4", kv_type="int8")
    engine.generate(PROMPT[:60], max_tokens=0)
    cold = engine.generate(PROMPT, max_tokens=0, user="cold")
    remote = (tmp_path / "remote").as_uri(), tmp_path / "key"
    store.remote.connect(*remote)
    store.remote.sync()
    assert board.run(RESUME, tmp_path / "empty", *remote) == [60, "remote", cold.prompt_logits.tolist()]
    assert board.run(RESUME, store.path) == [60, "disk", cold.prompt_logits.tolist()]
