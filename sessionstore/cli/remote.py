"""Commands that share a store with other boards."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sessionstore import RemoteError, RemoteStatus, Store
from sessionstore.cli import options, output
from sessionstore.cli.options import Json, StoreDir
from sessionstore.common.units import format_size, plural
from sessionstore.store.files import disk

commands = typer.Typer(
    name="remote", help="Share sessions and state with other boards, through a bucket or a folder."
)


@commands.command()
def connect(
    url: Annotated[str, typer.Argument(metavar="URL", help="s3://BUCKET/PREFIX or file:///FOLDER.")],
    key_file: Annotated[
        Path, typer.Option(metavar="FILE", help="The remote's key. It is made if the remote is new.")
    ],
    store: StoreDir = None,
) -> None:
    """Tie the store to a remote, and sync. Credentials and the endpoint come from the AWS_ variables."""
    path = options.store_path(store)
    with _undoing_new_store(path), Store(path) as opened:
        if opened.remote.connect(url, key_file):
            output.note(f"made the key {key_file}; every other board needs a copy")
            output.note(
                "keep one away from this board too: if the key is lost, so is everything on the remote"
            )
        try:
            _show(opened.remote.sync())
        except RemoteError as error:
            raise RemoteError(f"the store is connected, but its first sync failed: {error}") from None


@contextlib.contextmanager
def _undoing_new_store(path: Path) -> Iterator[None]:
    """Makes a missing store. If the block fails, it goes again, unless some process has changed it or has it open."""
    if Store.exists(path):
        yield
        return
    with disk.undoing_folders(path):
        others = set(disk.names(path))
        Store(path).close()
        made = {
            name: (path / name).read_bytes()
            for name in set(disk.names(path)) - others
            if (path / name).is_file()
        }
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError), disk.closing(disk.open_existing(path)) as lock:
                if (
                    disk.try_lock(lock, exclusive=True)
                    and set(disk.names(path)) == others | set(made)
                    and all((path / name).read_bytes() == data for name, data in made.items())
                ):
                    for name in made:
                        disk.unlink(path / name)
            raise


@commands.command()
def sync(store: StoreDir = None, as_json: Json = False) -> None:
    """Receive the other boards' changes, and send all that waits. `serve` and `chat` do so by themselves."""
    with options.existing_store(store) as opened:
        (output.as_json if as_json else _show)(opened.remote.sync())


@commands.command()
def status(store: StoreDir = None, as_json: Json = False) -> None:
    """Show what waits, and what the remote held at the last sync. It sends no request."""
    with options.store_if_any(store) as opened:
        (output.as_json if as_json else _show)(opened.remote.status() if opened else None)


@commands.command()
def prune(
    store: StoreDir = None,
    max_bytes: Annotated[int | None, options.size_option("How much state may remain.")] = None,
    older_than: Annotated[
        float | None, options.age_option("Remove state that has not grown for this long.")
    ] = None,
    unreadable: Annotated[
        bool, typer.Option("--unreadable", help="Give up damaged objects that no board has sent again.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove the remote's oldest state, and what dead boards left half sent. Transcripts stay."""
    with options.existing_store(store) as opened:
        removed = opened.remote.prune(max_bytes=max_bytes, older_than=older_than, unreadable=unreadable)
    if as_json:
        return output.as_json(removed)
    output.say(f"removed {plural(removed.tokens, 'token')} of state, {format_size(removed.bytes_freed)}")


@commands.command()
def disconnect(store: StoreDir = None) -> None:
    """Stop sharing. The store keeps its sessions, and the remote keeps what was sent."""
    with options.existing_store(store) as opened:
        found = opened.remote.status()
        opened.remote.disconnect()
    if found is None:
        return _show(found)
    output.say(output.one_line(f"disconnected from {found.url}"))
    if waiting := _waiting(found):
        output.note(f"this was still waiting: {waiting}")


@contextlib.contextmanager
def in_touch(store: Store) -> Iterator[None]:
    """Ask the remote for news first, and send before leaving. Both waits are bounded."""
    store.remote.start()
    try:
        yield
    finally:
        store.remote.close()
        _tell_what_waits(store)


def _tell_what_waits(store: Store) -> None:
    if (found := store.remote.status()) and (waiting := _waiting(found)):
        output.note(f"waiting for `sessionstore remote sync`: {waiting}")
        if found.last_error:
            output.note(found.last_error)


def _waiting(found: RemoteStatus) -> str:
    parts = {
        f"{plural(found.sessions_to_send, 'session')} to send": found.sessions_to_send,
        f"{plural(found.deletes_to_send, 'delete')} to send": found.deletes_to_send,
        f"{format_size(found.bytes_to_send)} of state to send": found.bytes_to_send,
        f"{plural(found.sessions_to_receive, 'session')} to receive": found.sessions_to_receive,
        f"{plural(found.objects_to_remove, 'object')} to remove": found.objects_to_remove,
    }
    return ", ".join(text for text, count in parts.items() if count)


def _show(found: RemoteStatus | None) -> None:
    if found is None:
        return output.say("this store has no remote")
    lines = [
        f"remote   {found.url}",
        f"key      {found.key_file}",
        f"holds    {plural(found.sessions, 'session')} ({format_size(found.transcript_bytes)}) "
        f"and {format_size(found.state_bytes)} of state",
        f"waiting  {_waiting(found) or 'nothing'}",
        *([f"error    {found.last_error}"] if found.last_error else []),
    ]
    output.say("\n".join(map(output.one_line, lines)))
