"""Start a llama-server with the flags that the store needs, and start it again if it dies."""

import collections
import contextlib
import itertools
import logging
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from sessionstore import InvalidInput
from sessionstore.adapters.llamacpp import program, template
from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected, Unreachable
from sessionstore.runtime import caches
from sessionstore.store.files import atomic

log = logging.getLogger(__name__)

_DEFAULT_CONTEXT = 8192
_CACHE_TYPES = {"float32": "f32", "float16": "f16", "int8": "q8_0"}
# When this process ends, even by SIGKILL, the pipe closes and the shell kills the server.
_TIED_TO_STDIN = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@"'


class Supervised(Endpoint):
    def __init__(
        self,
        model_file: Path,
        flags: Sequence[str],
        *,
        context: int | None,
        kv_type: str | None,
        threads: int | None,
        saves: bool,
    ) -> None:
        if not model_file.is_file():
            raise InvalidInput(f"there is no file {model_file}")
        self._key, slot_dir = secrets.token_urlsafe(32), caches.folder() / "slots" if saves else None
        if kv_type:
            flags = ["-ctk", _CACHE_TYPES[kv_type], "-ctv", _CACHE_TYPES[kv_type], *flags]
        super().__init__(self._key, slot_dir, model_file, flags)
        slots = [
            count
            for flag, count in itertools.pairwise(flags)
            if flag in ("-np", "--parallel") and count.isdecimal()
        ]
        # The slots divide the context.
        tokens = (context or _DEFAULT_CONTEXT) * int(slots[-1] if slots else 1)
        # The batches are small, since a prefill can be stopped and saved only between two.
        self._command = [program.require(), "-m", str(model_file), "-np", "1", "-b", "256", "-c", str(tokens)]
        self._command += ["-t", str(threads), *flags] if threads else flags
        # These come last, and so win. Otherwise a slot could hold rows that its ids do not describe.
        self._command += [
            "--cache-ram",
            "0",
            "--cache-reuse",
            "0",
            "--no-context-shift",
            "--host",
            "127.0.0.1",
        ]
        if slot_dir:
            slot_dir.mkdir(0o700, parents=True, exist_ok=True)
            self._command += ["--slot-save-path", str(slot_dir)]
        self._process: subprocess.Popen[bytes] | None = None
        self._starts = 0

    @property
    def is_in_our_hands(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def describe(self) -> tuple[int, Any]:
        if self.is_in_our_hands:
            with contextlib.suppress(Unreachable):  # It may be dying just now.
                return self._starts, self.call("/props")
        if self._process:
            log.warning("llama-server has ended; starting it again")
        self.reload()
        return self._starts, self.call("/props")

    def reload(self) -> bool:
        """A template that reads the clock shows only once the server runs. It is kept, to spare a second start."""
        kept, changed = self._kept_template(), []
        with contextlib.suppress(OSError, ValueError):
            changed = ["--chat-template", kept.read_bytes().decode()]
        self._start(changed)
        props = self.call("/props")
        if template.reads_the_clock(props.get("chat_template", "")) and "chat_template_tool_use" not in props:
            source = template.with_settable_date(props["chat_template"])
            self._start(["--chat-template", source])
            if self.slot_dir:
                with contextlib.suppress(OSError):
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    atomic.write(kept, source.encode(), overwrite=True)
        return True

    def _kept_template(self) -> Path:
        """Its name covers all that can choose a template: the program, the model, the flags and their files."""
        variables = sorted(pair for pair in os.environ.items() if pair[0].startswith("LLAMA_ARG_"))
        words = [self._command[0], str(self.model_file), *self.flags, *itertools.chain(*variables)]
        stamps = [caches.stamp(os.stat(word)) for word in words if os.path.isfile(word)]
        return caches.folder() / caches.TEMPLATES / xxhash.xxh3_128_hexdigest(ascii((words, stamps)).encode())

    def _start(self, further_flags: list[str]) -> None:
        self._stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._starts = f"http://127.0.0.1:{port}", self._starts + 1
        self._process = process = subprocess.Popen(
            ["sh", "-c", _TIED_TO_STDIN, "sh", *self._command, *further_flags, "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"LLAMA_API_KEY": self._key},
            start_new_session=True,
        )
        last_lines: collections.deque[bytes] = collections.deque(maxlen=20)
        reader = threading.Thread(target=last_lines.extend, args=(process.stdout,), daemon=True)
        reader.start()
        while process.poll() is None:
            with contextlib.suppress(Unreachable, Rejected):
                self.call("/health")
                return
            time.sleep(0.05)
        reader.join(1)
        lines = [line.decode(errors="replace").strip() for line in last_lines if line.strip()]
        cause = next(
            (line for line in lines if "error" in line.lower()), lines[-1] if lines else "it said nothing"
        )
        raise Unreachable(f"llama-server did not start: {cause:.300}")

    def close(self) -> None:
        self._stop()
        super().close()

    def _stop(self) -> None:
        if self._process and self._process.stdin:
            self._process.send_signal(signal.SIGKILL)  # It holds nothing that the store lacks.
            self._process.wait()
            self._process.stdin.close()
        self._process = None
