"""Starting the command costs about a second of imports, so a parent imports once and forks for each start.

Each child is a process like any other: it has its own pipes, takes signals, and ends as the interpreter does.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
from pathlib import Path


class Parent:
    def __init__(self):
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__], stdin=theirs, cwd=Path(__file__).parents[2]
            )

    def start(self, arguments, stdout=None, stderr=None):
        """Output goes to these files, or else to pipes."""
        child, (ours, theirs), (reading, writing) = Child(), socket.socketpair(), os.pipe()
        child.stdin, passed = os.fdopen(writing, "w"), [reading]
        for name, file in {"stdout": stdout, "stderr": stderr}.items():
            reading, writing = (None, os.dup(file.fileno())) if file else os.pipe()
            setattr(child, name, file or os.fdopen(reading))
            passed.append(writing)
        socket.send_fds(self._requests, [b"."], passed := [*passed, theirs.detach()])
        for descriptor in passed:
            os.close(descriptor)
        ours.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        child.reports, child.pid = ours, int(ours.recv(10))
        return child

    def close(self):
        self._requests.close()
        self._process.wait()


class Child:
    """As much of `subprocess.Popen` as the tests use."""

    returncode = None

    def wait(self, timeout=None):
        if self.returncode is None:
            self.reports.settimeout(timeout)
            self.returncode = int(self.reports.recv(10))
            self.reports.close()
        return self.returncode

    def send_signal(self, number):
        with contextlib.suppress(BlockingIOError):
            return self.wait(0)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


def _import_the_product():
    for name in ("sessionstore", "sessionstore.engine"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not re.search(
                r"\.(source|transformers|adapters\.mlx)\b", module.name
            ):  # Numba, torch and MLX.
                importlib.import_module(module.name)
    gc.freeze()


def _fork_for_each_request():
    """Returns only in a child. A process between the two reports the child's id, and later its status."""
    requests = socket.socket(fileno=os.dup(0))
    while passed := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            with requests, socket.socket(fileno=passed.pop()) as reports, reports.makefile() as request:
                asked, pid = json.loads(request.readline()), os.fork()
                for standard, descriptor in enumerate(passed):
                    if not pid:
                        os.dup2(descriptor, standard)
                    os.close(descriptor)
                if not pid:
                    return asked
                reports.sendall(b"%10d" % pid)
                reports.sendall(b"%10d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os._exit(0)
        for descriptor in passed:
            os.close(descriptor)
        os.waitpid(-1, os.WNOHANG)
    sys.exit()


if __name__ == "__main__":
    _import_the_product()
    sys.argv[1:], variables, folder = _fork_for_each_request()
    # The parent's streams remember what kind of file they had.
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    importlib.import_module("sessionstore.cli").main()
