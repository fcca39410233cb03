"""Tie a store to a remote, and found the remote if it is new.

A failure leaves nothing behind, but for a marker that was written or may yet arrive. Its key then stays too.
"""

import contextlib
import os
from pathlib import Path

from sessionstore.errors import InvalidInput, RemoteError
from sessionstore.remote.bucket import Bucket, checked_url, folder_of, outcome
from sessionstore.remote.cipher import Key
from sessionstore.remote.client import Refused
from sessionstore.remote.vault import MARKER, Vault
from sessionstore.store.catalogue import remote_log
from sessionstore.store.catalogue.remote_log import Settings
from sessionstore.store.files import atomic, disk
from sessionstore.store.files.folder import Folder

_TRIAL = f"{MARKER}-trial"


def connect(folder: Folder, url: str, key_file: Path) -> bool:
    """Returns whether it made the key."""
    settings = Settings(checked_url(url), str(key_file))
    # A store that cannot be written must fail here, before there is a marker.
    with folder.catalogue.write() as db:
        if (current := remote_log.settings(db)) and current.url != settings.url:
            raise InvalidInput(
                f"this store is connected to {current.url}; run `sessionstore remote disconnect` first"
            )
    with contextlib.ExitStack() as stack:
        if place := folder_of(settings.url):
            atomic.refuse_inside(folder.root, place / MARKER, "a remote")
            if key_file.resolve().is_relative_to(place.resolve()):
                raise InvalidInput(f"{key_file} lies on the remote that it locks; keep it elsewhere")
            try:
                stack.enter_context(disk.undoing_folders(place))
                disk.make_folders(place)
            except OSError as error:
                raise RemoteError(f"cannot make the folder {place}: {error.strerror}") from None
        bucket = stack.enter_context(contextlib.closing(Bucket(settings.url)))
        is_new, makes_key = outcome(bucket.get(MARKER)) is None, not os.path.lexists(key_file)
        if is_new:
            _try_out(bucket)
        elif makes_key:
            raise _needs_key(settings)
        if makes_key:
            _found_with_new_key(bucket, settings)
        else:
            _join(settings, founds=is_new)
    with folder.catalogue.write() as db:
        if is_new:
            remote_log.disconnect(db)
        remote_log.connect(db, settings)
        remote_log.note_key(db, Key(key_file).id)
    return makes_key


def _try_out(bucket: Bucket) -> None:
    """The first delete keeps the trial off a remote that would not let go of it."""
    outcome(bucket.delete(_TRIAL))
    try:
        outcome(bucket.put(_TRIAL, b""))
    except BaseException:
        with contextlib.suppress(RemoteError):
            outcome(bucket.delete(_TRIAL))
        raise
    outcome(bucket.delete(_TRIAL))


def _join(settings: Settings, *, founds: bool) -> None:
    vault = Vault(settings)
    with contextlib.closing(vault.bucket):
        if founds:
            vault.found()
        vault.require_ours()


def _found_with_new_key(bucket: Bucket, settings: Settings) -> None:
    key_file = Path(settings.key_file)
    Key.make(key_file)
    key = Key(key_file)
    try:
        _join(settings, founds=True)
    except RemoteError as error:
        kept = RemoteError(
            f"{error}; the new key {key_file} is kept, since the remote may depend on it: connect again with it"
        )
        try:
            marker = outcome(bucket.get(MARKER))
        except RemoteError:
            raise kept from None
        if marker is None and not isinstance(error, Refused):
            raise kept from None
        if marker is not None and key.open(MARKER, marker) is not None:
            return  # Only the answer was lost.
        disk.unlink(key_file)
        raise (error if marker is None else _needs_key(settings)) from None


def _needs_key(settings: Settings) -> RemoteError:
    return RemoteError(
        f"{settings.url} has a key already; copy its file from another board to {settings.key_file}"
    )
