"""Commands that only look. They never create a store."""

import enum
import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from sessionstore import CheckpointInfo, Found, SegmentInfo, Session, SessionSummary, Stats, Usage
from sessionstore.cli import options, output
from sessionstore.cli.options import AnyUser, Json, SessionName, StoreDir, User
from sessionstore.common.units import format_age, format_limit, format_size, plural
from sessionstore.store.geometry import describe
from sessionstore.store.results import DEFAULT_USER

commands = typer.Typer()

_USUAL_FOUND = 20


class Order(enum.StrEnum):
    USED = "used"
    NAME = "name"
    USER = "user"
    SIZE = "size"
    TOKENS = "tokens"


@commands.command()
def ls(
    store: StoreDir = None,
    user: AnyUser = None,
    model: Annotated[str, typer.Option(metavar="TEXT", help="Only models whose name holds this.")] = "",
    pinned: Annotated[bool, typer.Option("--pinned", help="Only pinned sessions.")] = False,
    sort: Annotated[Order, typer.Option(case_sensitive=False, help="The order of the list.")] = Order.USED,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order round.")] = False,
    limit: Annotated[int | None, options.count_option("Only the first N sessions.")] = None,
    as_json: Json = False,
) -> None:
    """List sessions, and each user's anonymous state."""
    sessions: list[SessionSummary] = []
    usage: tuple[Usage, ...] = ()
    with options.store_if_any(store) as opened:
        if opened and sort is Order.SIZE:  # Only a lookup of each session tells its size.
            sessions = opened.sessions(user=user, model=model, pinned=pinned)
            sessions = sorted(sessions, key=lambda session: -session.cached_bytes, reverse=reverse)[:limit]
        elif opened:
            sessions = opened.sessions(
                user=user, model=model, pinned=pinned, order=sort, reverse=reverse, limit=limit
            )
        if opened and not pinned:
            usage = opened.usage()
    wanted = model.strip().casefold()
    anonymous = [
        part
        for part in usage
        if part.anonymous_tokens and user in (None, part.user) and wanted in part.model.casefold()
    ]
    if as_json:
        unnamed = [
            {"name": None, "user": part.user, "model": part.model, "fingerprint": part.fingerprint}
            | {"cached_tokens": part.anonymous_tokens, "cached_bytes": part.anonymous_bytes}
            for part in anonymous
        ]
        return output.as_json_lines([*map(vars, sessions), *unnamed])
    rows: list[list[str | int]] = []
    for found in sessions:
        size = format_size(found.cached_bytes)
        used = format_age(time.time() - found.used_at) + (", pinned" if found.pinned else "")
        used += ", back with turns that its delete had not seen" if found.outlived_delete else ""
        rows.append([found.name, found.user, found.model, found.length, found.cached_tokens, size, used])
    for part in anonymous:
        size = format_size(part.anonymous_bytes)
        rows.append(["(anonymous)", part.user or "(shared)", part.model, "", part.anonymous_tokens, size, ""])
    if rows:
        output.table(
            ["SESSION", "USER", "MODEL", "TOKENS", "CACHED", "SIZE", "LAST USE"], rows, right=["SIZE"]
        )
    else:
        output.note(
            f"no sessions{' match' if user or wanted or pinned else ''} in {options.store_path(store)}"
        )


@commands.command()
def show(name: SessionName, store: StoreDir = None, user: User = DEFAULT_USER, as_json: Json = False) -> None:
    """Show a session's transcript, geometry, hashes and files."""
    with options.existing_store(store) as opened:
        session, files = opened.session(name, user=user), opened.segments(session=name, user=user)
    if as_json:
        return output.as_json(
            output.fields_of(session) | {"geometry": json.loads(session.geometry.to_json()), "files": files}
        )
    output.pairs(_facts(session))
    if files:
        output.say()
        rows = [[file.start, file.length, *_file_cells(file)] for file in files]
        output.table(["FROM", "TOKENS", "SIZE", "CODEC", "FILE"], rows, right=["SIZE"])
    if checkpoints := _checkpoints_of(files):
        output.say()
        rows = [[checkpoint.position, *_file_cells(checkpoint)] for checkpoint in checkpoints]
        output.table(["CHECKPOINT AT", "SIZE", "CODEC", "FILE"], rows, right=["SIZE"])
    for message in session.messages:
        output.say(f"\n{output.one_line(message['role'])}:")
        text = _readable(message.get("content"))
        output.say("\n".join(f"  {line}".rstrip() for line in output.safe(text).split("\n")))


def _readable(content: object) -> str:
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "name": name, "text": str(text)}:
            return f"[document {name}]\n{text}\n[end of the document]"
        case list(parts):
            return "\n".join(map(_readable, parts))
    return json.dumps(content, ensure_ascii=False)


def _file_cells(file: SegmentInfo | CheckpointInfo) -> list[str | int]:
    return [format_size(file.size), file.codec, f"{file.path} (damaged)" if file.damaged else file.path]


def _checkpoints_of(segments: list[SegmentInfo]) -> list[CheckpointInfo]:
    return [checkpoint for segment in segments for checkpoint in segment.checkpoints]


def _facts(session: Session) -> dict[str, str | int]:
    return {
        "session": f"{session.name} (pinned)" if session.pinned else session.name,
        "user": session.user,
        "model": session.model,
        "identity": session.geometry.model,
        "geometry": describe(session.geometry),
        "fingerprint": session.fingerprint,
        "tokens": f"{session.length:,}, of which {session.cached_tokens:,} cached",
        "token hash": session.token_hash,
        "revision": session.revision,
        "last use": format_age(time.time() - session.used_at),
    }


@commands.command()
def tree(
    store: StoreDir = None,
    user: Annotated[
        str | None, typer.Option("--user", "-u", metavar="NAME", help="What this user can use.")
    ] = None,
    model: Annotated[str, typer.Option(metavar="TEXT", help="Only models whose name holds this.")] = "",
    as_json: Json = False,
) -> None:
    """Draw which state is shared with what."""
    with options.store_if_any(store) as opened:
        segments = opened.segments(user=user) if opened else []
    segments = [segment for segment in segments if model.strip().casefold() in segment.model.casefold()]
    if as_json:
        return output.as_json(segments)
    if not segments:
        output.note(f"no state in {options.store_path(store)}")
    for line in _drawn(segments):
        output.say(output.one_line(line))


def _drawn(segments: list[SegmentInfo]) -> Iterator[str]:
    """A run of segments with no branch is one line. Not recursive: trees run thousands deep."""
    children: dict[int | str, list[SegmentInfo]] = defaultdict(list)
    for segment in segments:
        children[segment.parent or segment.model].append(segment)
    for model in sorted({segment.model for segment in segments}):
        yield model
        stack = [(root, "", root is children[model][-1]) for root in reversed(children[model])]
        while stack:
            first, indent, is_last = stack.pop()
            run = [first]
            while not run[-1].sessions and len(below := children[run[-1].id]) == 1:
                if below[0].user != first.user or below[0].start != run[-1].start + run[-1].length:
                    break
                run.append(below[0])
            last, below = run[-1], children[run[-1].id]
            names = ", ".join(
                name if user == first.user else f"{name} ({user})" for user, name in last.sessions
            )
            yield (
                f"{indent}{'└─' if is_last else '├─'} {first.start:,}–{last.start + last.length:,}  "
                f"{_summary(run)}{f'  ← {names}' if names else ''}"
            )
            stack += [
                (child, indent + ("   " if is_last else "│  "), child is below[-1])
                for child in reversed(below)
            ]


def _summary(run: list[SegmentInfo]) -> str:
    checkpoints = _checkpoints_of(run)
    files: list[SegmentInfo | CheckpointInfo] = [*run, *checkpoints]
    parts = [
        run[0].user or "(shared)",
        plural(len(files), "file"),
        format_size(sum(file.size for file in files)),
    ]
    if checkpoints:
        positions = " ".join(f"{checkpoint.position:,}" for checkpoint in checkpoints)
        parts.append(f"{plural(len(checkpoints), 'checkpoint')} at {positions}")
    if any(file.damaged for file in files):
        parts.append("damaged")
    return ", ".join(parts)


@commands.command()
def stats(store: StoreDir = None, user: AnyUser = None, as_json: Json = False) -> None:
    """Show what is stored, by user and model, and what the store has done since it was made."""
    from sessionstore.runtime import caches

    with options.existing_store(store) as opened:
        found = opened.stats()
    usage = sorted((part for part in found.usage if user in (None, part.user)), key=lambda part: -part.bytes)
    transcripts = [part for part in found.transcripts if user in (None, part.user)]
    if as_json:
        cache = {"path": str(caches.folder()), "bytes": caches.size()}
        return output.as_json(
            output.fields_of(found) | {"usage": usage, "transcripts": transcripts, "cache": cache}
        )
    limit = found.limits.max_bytes if user is None else found.limits.quota_of(user)
    state = format_size(sum(part.bytes for part in usage))
    state += f" for {plural(sum(part.tokens for part in usage), 'token')}"
    files = sum(part.segments + part.checkpoints for part in usage)
    state += f" in {plural(files, 'file')} (limit: {format_limit(limit)})"
    output.pairs(
        {"store": str(opened.path)}
        | ({} if user is None else {"user": user})
        | {
            "sessions": sum(part.sessions for part in transcripts),
            "transcripts": format_size(sum(part.bytes for part in transcripts)),
            "state": f"{state}, of which {format_size(found.pinned_bytes)} is pinned"
            if user is None
            else state,
            **_checkpoints_and_budget(found, usage),
            "cache": f"{format_size(caches.size())} of weights and kernels in {caches.folder()}; "
            "`prune --cache` removes it",
        }
    )
    if usage:
        output.say()
        rows: list[list[str | int]] = [
            [
                part.user or "(shared)",
                part.model,
                part.segments + part.checkpoints,
                part.tokens,
                format_size(part.bytes),
            ]
            for part in usage
        ]
        output.table(["USER", "MODEL", "FILES", "TOKENS", "STATE"], rows, right=["STATE"])
    if len(transcripts) > 1:
        output.say()
        rows = [[part.user, part.sessions, format_size(part.bytes)] for part in transcripts]
        output.table(["USER", "SESSIONS", "TRANSCRIPTS"], rows, right=["TRANSCRIPTS"])
    output.say("\nSince the store was made, for all users. A turn that is served from memory reads nothing.")
    output.pairs(_history(found))


def _checkpoints_and_budget(found: Stats, usage: list[Usage]) -> dict[str, str]:
    facts = {}
    if count := sum(part.checkpoints for part in usage):
        size = format_size(sum(part.checkpoint_bytes for part in usage))
        facts["checkpoints"] = f"{count:,} of those files, with {size}"
    if (budget := found.limits.max_daily_write_bytes) is not None:
        facts["written today"] = (
            f"{format_size(found.bytes_written_today)} of a budget of {format_size(budget)}"
        )
        if found.write_budget_spent:
            facts["written today"] += "; it is spent, so only transcripts are saved until 00:00 UTC"
    return facts


def _history(found: Stats) -> dict[str, str | int]:
    def listed(counts: dict[str, Any]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"

    gone = max(0, found.tokens_written - found.tokens)
    return {
        "lookups": f"{found.hits + found.misses:,}: {found.hits:,} found some state, {found.misses:,} found none",
        "ended as": listed(found.reasons),
        "read": plural(found.tokens_loaded, "token"),
        "written": f"{plural(found.tokens_written, 'token')} ({format_size(found.bytes_written)}), "
        f"of which {gone:,} have since been removed",
        "evictions": listed(found.evictions),
    }


@commands.command()
def search(
    query: Annotated[list[str], typer.Argument(metavar="QUERY", help="The words, which must all occur.")],
    store: StoreDir = None,
    user: User = DEFAULT_USER,
    limit: Annotated[
        int | None, options.count_option(f"Only the latest N; {_USUAL_FOUND} by default.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find a user's conversations by their words.

    Case and accents do not matter. A word of three letters or more also finds those that begin with it.
    """
    most = _USUAL_FOUND if limit is None else limit
    with options.store_if_any(store) as opened:
        found = opened.search(" ".join(query), user=user, limit=most + 1) if opened else []
    if as_json:
        return output.as_json_lines([vars(each.session) | _place(each) for each in found[:most]])
    for each in found[:most]:
        output.say(f"{output.one_line(each.session.name)} ({format_age(time.time() - each.session.used_at)})")
        typer.echo(f"  {_marked(each)}")
    if len(found) > most:
        output.note("older conversations match too; --limit shows more")
    elif not found:
        output.note(f"no conversation of user {user!r} matches")


def _place(found: Found) -> dict[str, object]:
    return {"message": found.message, "excerpt": found.excerpt, "spans": found.spans}


def _marked(found: Found) -> str:
    """`typer.echo` takes the styles out again unless it writes to a terminal."""
    edges = [0, *(edge for span in found.spans for edge in span), len(found.excerpt)]
    pieces = [output.safe(re.sub(r"\s+", " ", found.excerpt[a:b])) for a, b in itertools.pairwise(edges)]
    pieces[1::2] = [typer.style(piece, bold=True, underline=True) for piece in pieces[1::2]]
    return "".join(pieces)
