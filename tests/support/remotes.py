"""Real remotes on this machine: a folder, and SeaweedFS on loopback. A relay makes the network slow or cuts it."""

import contextlib
import os
import socket
import subprocess
import threading
import time
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store, from_url

from sessionstore import Store

BUCKET = "boards"
_PORTS = ("s3", "master", "filer", "volume")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def seaweed(folder):
    """Gives the variables that a client needs. `weed` must be on the PATH. It makes a bucket at its first object."""
    flags = [f"-{name}.port{kind}" for name in _PORTS for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    variables = {"AWS_ACCESS_KEY_ID": "board", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_ENDPOINT": endpoint}
    command = ["weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=64"]
    command += ["-s3.port.iceberg=0", *(f"{flag}={port}" for flag, port in ports.items())]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
    try:
        settings = {name.lower(): value for name, value in variables.items()}
        impatient = {"allow_http": True, "timeout": "1s"}
        client = S3Store(BUCKET, **settings, client_options=impatient, retry_config={"max_retries": 0})
        for attempt in range(600):  # For some 15 seconds after it first answers, writes may hang.
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(BaseError, OSError):
                for number in range(20):
                    client.put(f"ready/{attempt}-{number}", b"ready" * 1000, mode="create")
                break
            time.sleep(0.1)
        yield variables
    finally:
        process.kill()
        process.wait()


class Objects:
    """A remote as its owner sees it, without the key."""

    def __init__(self, url):
        self.url = url
        self._store = from_url(
            url, **{"client_options": {"allow_http": True}} if url[:2] == "s3" else {"mkdir": True}
        )

    def sizes(self, folder=None):
        return {each["path"]: each["size"] for page in self._store.list(folder) for each in page}

    def names(self, folder=None):
        return sorted(self.sizes(folder))

    def contents(self, folder=None):
        return {name: self[name] for name in self.names(folder)}

    def download(self, name):
        return self._store.get(name).bytes()

    def __getitem__(self, name):
        return bytes(self.download(name))

    def __setitem__(self, name, data):
        self._store.put(name, data)

    def __delitem__(self, name):
        self._store.delete(name)


class Relay:
    """Passes TCP on to a server on loopback. All of its answers wait in one queue, as they do for one cable."""

    def __init__(self, target, bytes_a_second=None):
        self._target, self.bytes_a_second = ("127.0.0.1", urlsplit(target).port), bytes_a_second
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_open, self.bytes_sent, self._free_at, self._queue = threading.Event(), 0, 0, threading.Lock()
        self.is_open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_open.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, socket.create_connection(self._target) as server:
            answers = threading.Thread(target=self._pass, args=(server, client, True), daemon=True)
            answers.start()
            self._pass(client, server, False)
            answers.join()

    def _pass(self, source, target, is_answer):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                self.is_open.wait()
                with self._queue:
                    self.bytes_sent += 0 if is_answer else len(data)
                    if is_answer and self.bytes_a_second:
                        # A late wake-up is made good, or the cable would be slower than it is said to be.
                        self._free_at = (
                            max(self._free_at, time.monotonic() - 0.01) + len(data) / self.bytes_a_second
                        )
                    due = self._free_at if is_answer else 0
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def second_board(first):
    """Gives a new store, which shares a folder with the first and has heard of all that the first holds."""
    beside = first.path.parent
    with Store(beside / "second") as second:
        for store in (first, second):
            store.remote.connect((beside / "remote").as_uri(), beside / "key")
            store.remote.sync()
        yield second
