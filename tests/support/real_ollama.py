"""An Ollama from the PATH, on loopback, with an empty home and without its cloud."""

import contextlib
import os
import socket
import subprocess

import httpx

from tests.support.server import wait_until


@contextlib.contextmanager
def real_ollama(home, modelfiles, **settings):
    """Gives its URL. Its models are then in `home / "models"`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    own = {
        "HOME": home,
        "OLLAMA_HOST": host,
        "OLLAMA_MODELS": home / "models",
        "OLLAMA_NO_CLOUD": 1,
    } | settings
    environment = {"PATH": os.environ["PATH"]} | {name: str(value) for name, value in own.items()}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": environment}

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/api/version", trust_env=False).is_success

    home.mkdir(exist_ok=True)
    with subprocess.Popen(["ollama", "serve"], **quiet) as process:
        try:
            wait_until(answers)
            for name, text in modelfiles.items():
                (home / "Modelfile").write_text(text)
                subprocess.run(["ollama", "create", name, "-f", home / "Modelfile"], check=True, **quiet)
            yield f"http://{host}"
        finally:
            process.terminate()
