"""The remote's key, and the cipher that binds each object to its name."""

import contextlib
import hmac
import os
import re
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from sessionstore.errors import InvalidInput, RemoteError
from sessionstore.store.files import disk

KEY_BYTES = 32
_NONCE_BYTES, _TAG_BYTES = 12, 16
OVERHEAD = _NONCE_BYTES + _TAG_BYTES


class Key:
    """ChaCha20-Poly1305, since many boards have no instructions for AES."""

    def __init__(self, path: Path) -> None:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read(1024).strip()
        except OSError as error:
            raise RemoteError(f"cannot read the key file {path}: {error.strerror}") from None
        if not re.fullmatch(f"[0-9a-fA-F]{{{2 * KEY_BYTES}}}", text):
            raise InvalidInput(f"{path} is not a key file, which has {2 * KEY_BYTES} hexadecimal digits")
        self._secret = bytes.fromhex(text)

    @staticmethod
    def make(path: Path) -> None:
        """In place, since a rename could replace a key that another process has just made."""
        try:
            with disk.closing(disk.create(path)) as descriptor, contextlib.ExitStack() as on_failure:
                on_failure.callback(disk.unlink, path)
                disk.write(descriptor, [memoryview(f"{os.urandom(KEY_BYTES).hex()}\n".encode())], 0)
                disk.sync(descriptor)
                disk.sync_folder(path.parent)
                on_failure.pop_all()
        except OSError as error:
            raise RemoteError(f"cannot write the key file {path}: {error.strerror}") from None

    @property
    def id(self) -> str:
        """It tells keys apart, and gives nothing of them away."""
        return self._hash("id", "")[:8].hex()

    def new_name(self, folder: str) -> str:
        """It is never used twice, so no object changes, and equal contents do not show."""
        return f"{folder}/{self._hash('name', os.urandom(16).hex())[:16].hex()}"

    def seal(self, name: str, plain: bytes, place: bytes = b"") -> bytes:
        """Only a reader who gives the same name and `place` can open it."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher(name).encrypt(nonce, plain, place)

    def open(self, name: str, sealed: bytes, place: bytes = b"") -> bytes | None:
        """None if it was changed, cut, sealed with another key, or belongs elsewhere."""
        try:
            return self._cipher(name).decrypt(sealed[:_NONCE_BYTES], memoryview(sealed)[_NONCE_BYTES:], place)
        except (InvalidTag, ValueError):
            return None

    def _cipher(self, name: str) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(self._hash("object", name))

    def _hash(self, purpose: str, text: str) -> bytes:
        return hmac.digest(self._secret, f"{purpose} {text}".encode(), "sha256")
