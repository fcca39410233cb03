"""A llama-server from the PATH, as its owner would run it."""

import contextlib
import socket
import subprocess
import time

import httpx


@contextlib.contextmanager
def llama_server(model, slot_dir, *flags, port=0):
    """Without a model it is a router, which must get the time to stop its own servers."""
    with socket.create_server(("127.0.0.1", port)) as free:
        port = free.getsockname()[1]
    own = ["-m", model, "-c", 4096, "--cache-ram", 0, "--slot-save-path", slot_dir] if model else []
    command = ["llama-server", "--port", port, *own, *flags]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600) as client:
                while process.poll() is None:
                    with contextlib.suppress(httpx.TransportError):
                        if client.get("/health").is_success:
                            break
                    time.sleep(0.05)
                yield client
        finally:
            process.kill() if model else process.terminate()
