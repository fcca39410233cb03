"""Commands that decide what the store keeps."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from sessionstore import Removed, Session, SessionConflict, SessionNotFound, SessionSummary, Store
from sessionstore.cli import options, output, remote, users
from sessionstore.cli.options import AnyUser, Json, SessionName, StoreDir, User, Yes
from sessionstore.common.units import format_limit, format_size, plural
from sessionstore.store.results import DEFAULT_USER

commands = typer.Typer()

NewName = Annotated[str, typer.Argument(metavar="NEW", help="The new name.")]


@commands.command()
def prune(
    store: StoreDir = None,
    max_bytes: Annotated[int | None, options.size_option("Evict down to this size, such as 2GiB.")] = None,
    keep: Annotated[int | None, options.count_option("Keep the state of the N latest sessions.")] = None,
    older_than: Annotated[
        float | None, options.age_option("Evict what is unused this long, such as 7d.")
    ] = None,
    user: AnyUser = None,
    cache: Annotated[
        bool, typer.Option("--cache", help="Remove packed weights and compiled kernels too.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Evict state, least recently used first. Transcripts and pinned sessions stay."""
    removed = Removed(0, 0, 0)
    with options.store_if_any(store) as opened:
        if opened:
            removed = opened.prune(
                max_bytes=max_bytes, keep=keep, older_than=older_than, user=user, dry_run=dry_run
            )
    _report(removed, "would evict" if dry_run else "evicted", as_json)
    if cache:
        from sessionstore.runtime import caches

        size = format_size(caches.size())
        if not dry_run:
            caches.clear()
        output.note(f"{'would remove' if dry_run else 'removed'} {size} from {caches.folder()}")


@commands.command()
def rm(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="SESSION...", autocompletion=options.session_names)
    ] = None,
    store: StoreDir = None,
    user: Annotated[str | None, typer.Option("--user", "-u", metavar="NAME", help="Whose sessions.")] = None,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="The user's state that has no session.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="All of the user's sessions and state.")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Erase sessions for good: their messages, ids and state. Several at once need a confirmation."""
    if [bool(names), anonymous, everything].count(True) != 1 or (not names and user is None):
        raise typer.BadParameter("name sessions, or give --user NAME with one of --anonymous and --all")
    user = DEFAULT_USER if user is None else user
    with options.existing_store(store) as opened:
        seen = {name: _place(opened, name, user) for name in names or ()}
        with remote.in_touch(opened):
            if names:
                # Every name is looked up first, so that a slip in one erases nothing.
                found: Sequence[SessionSummary] = [_as_seen(opened, name, user, seen[name]) for name in seen]
            else:
                found = [] if anonymous else opened.sessions(user=user)
            if len(found) > (1 if names else 0):
                output.confirm(f"Erase {plural(len(found), 'session')} of user {user!r} for good?", yes=yes)
            if names:
                parts = [opened.delete(each.name, user=user, if_revision=each.revision) for each in found]
            else:
                parts = [opened.delete_user(user, anonymous_only=anonymous)]
    totals = (
        sum(part.segments for part in parts),
        sum(p.tokens for p in parts),
        sum(p.bytes_freed for p in parts),
    )
    _report(Removed(*totals, parts[-1].detail), f"erased {plural(len(found), 'session')} and", as_json)


def _place(store: Store, name: str, user: str) -> tuple[int, int] | None:
    with contextlib.suppress(SessionNotFound):
        session = store.session(name, user=user)
        return session.id, session.revision
    return None


def _as_seen(store: Store, name: str, user: str, seen: tuple[int, int] | None) -> Session:
    """The remote's news may have brought turns that nobody here has seen, or the whole session."""
    if _place(store, name, user) != seen:
        raise SessionConflict(
            f"another board has made, changed or deleted session {name!r}, so nothing was erased; "
            "see `sessionstore ls`, and run `rm` again to erase it as it is now"
        )
    return store.session(name, user=user)


def _report(removed: Removed, verb: str, as_json: bool) -> None:
    if as_json:
        output.as_json(removed)
    else:
        output.say(
            f"{verb} the state of {plural(removed.tokens, 'token')} ({format_size(removed.bytes_freed)})"
        )
    if removed.detail:
        output.note(removed.detail)


@commands.command()
def fork(
    name: SessionName,
    new_name: NewName,
    store: StoreDir = None,
    user: User = DEFAULT_USER,
    length: Annotated[int | None, options.count_option("Take only the first N tokens.")] = None,
    as_json: Json = False,
) -> None:
    """Start a session from another. The two share their state."""
    with options.existing_store(store) as opened:
        forked = opened.fork(name, new_name, length=length, user=user)
    if as_json:
        return output.as_json(
            {"name": forked.name, "length": forked.length, "message_count": forked.message_count}
        )
    output.say(
        f"{new_name} starts with {plural(forked.message_count, 'message')}, {plural(forked.length, 'token')}"
    )


@commands.command()
def rename(name: SessionName, new_name: NewName, store: StoreDir = None, user: User = DEFAULT_USER) -> None:
    """Give a session another name."""
    with options.existing_store(store) as opened:
        opened.rename(name, new_name, user=user)


@commands.command()
def pin(name: SessionName, store: StoreDir = None, user: User = DEFAULT_USER) -> None:
    """Exempt a session's state from eviction. It still counts towards the limits."""
    with options.existing_store(store) as opened:
        opened.pin(name, user=user)
        _warn_of_pins(opened)


@commands.command()
def unpin(name: SessionName, store: StoreDir = None, user: User = DEFAULT_USER) -> None:
    """Let a session's state be evicted again."""
    with options.existing_store(store) as opened:
        opened.unpin(name, user=user)


def _warn_of_pins(store: Store) -> None:
    if shortfall := store.prune().detail:
        output.note(shortfall)


@commands.command()
def limits(
    store: StoreDir = None,
    max_bytes: Annotated[Any, options.size_option("Of all state.", clearable=True)] = None,
    max_sessions: Annotated[Any, options.count_option("Sessions that have state.", clearable=True)] = None,
    max_tokens: Annotated[
        Any, options.count_option("Tokens of state in each session.", clearable=True)
    ] = None,
    max_user_bytes: Annotated[Any, options.size_option("Of each user's state.", clearable=True)] = None,
    max_user_pinned_bytes: Annotated[
        Any, options.size_option("Of each user's pinned state.", clearable=True)
    ] = None,
    max_user_transcript_bytes: Annotated[
        Any, options.size_option("Of each user's ids and messages.", clearable=True)
    ] = None,
    max_daily_write_bytes: Annotated[
        Any, options.size_option("Of state written in a day, to spare an SD card.", clearable=True)
    ] = None,
    user: Annotated[
        str | None,
        typer.Option("--user", "-u", metavar="NAME", help="Set --max-user-bytes for one user only."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the limits, or set them and evict until they hold. `none` clears one."""
    given = {"max_bytes": max_bytes, "max_sessions": max_sessions, "max_tokens": max_tokens}
    given |= {
        "max_user_pinned_bytes": max_user_pinned_bytes,
        "max_user_transcript_bytes": max_user_transcript_bytes,
        "max_daily_write_bytes": max_daily_write_bytes,
    }
    if user is not None and any(value is not None for value in given.values()):
        raise typer.BadParameter("one user's quota is set with --user NAME --max-user-bytes SIZE")
    changing = any(value is not None for value in (*given.values(), max_user_bytes))
    with Store(options.store_path(store), create=changing) as opened:
        if user is None:
            found = opened.limits(**given, max_user_bytes=max_user_bytes)
        else:
            found = users.set_quota(opened, user, max_user_bytes)
        if changing:
            _warn_of_pins(opened)
    if as_json:
        return output.as_json(found)
    shown: dict[str, str | int] = {
        "max-bytes": format_limit(found.max_bytes),
        "max-sessions": "none" if found.max_sessions is None else found.max_sessions,
        "max-tokens": "none" if found.max_tokens is None else found.max_tokens,
        "max-user-bytes": format_limit(found.max_user_bytes),
    }
    shown |= {f"  for {output.one_line(name)}": format_size(size) for name, size in found.quotas.items()}
    shown["max-user-pinned-bytes"] = format_limit(found.max_user_pinned_bytes)
    shown["max-user-transcript-bytes"] = format_limit(found.max_user_transcript_bytes)
    shown["max-daily-write-bytes"] = format_limit(found.max_daily_write_bytes)
    output.pairs(shown)
