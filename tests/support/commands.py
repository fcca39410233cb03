"""Run the command as a user would, in a process of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "cli.py")]

parent = None
"""Gives the `forking.Parent` that spares a start its imports. The tests set it, and the benchmarks do not."""


def run(*arguments, status=0, stdin="", **environment):
    """With variables of its own, the command starts afresh, since some take effect as it imports."""
    words, typed = list(map(str, arguments)), stdin.encode() if isinstance(stdin, str) else stdin
    if parent and not environment:
        done = _run_forked(words, typed)
    else:
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        done = subprocess.run(COMMAND + words, input=typed, capture_output=True, env=variables, timeout=300)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def _run_forked(words, typed):
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        child = parent().start(words, stdout, stderr)
        try:
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.buffer.write(typed)
            child.wait(300)
        finally:
            child.send_signal(9)
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(words, child.returncode, stdout.read(), stderr.read())


def report(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def refusal(*arguments, status=1, **options):
    """The one line of an expected error."""
    done = run(*arguments, status=status, **options)
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert done.stderr.endswith(line + "\n")
    return line


def start(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*COMMAND, *map(str, arguments)], text=True, **pipes | options)
