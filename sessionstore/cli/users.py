"""Commands that give and take the server's keys."""

import time
from collections import Counter
from typing import Annotated

import typer

from sessionstore import InvalidInput, Store
from sessionstore.cli import options, output, remote
from sessionstore.cli.options import Json, StoreDir, Yes
from sessionstore.common import checks
from sessionstore.common.units import format_age, format_limit, format_size, plural
from sessionstore.store.keyring import Keyring
from sessionstore.store.results import DEFAULT_USER, Limit, Limits

commands = typer.Typer(name="users", help="Manage who may use the server. Changes take effect at once.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")]


def _opened(given: str | None, *, create: bool = False) -> Store:
    store = Store(options.store_path(given), create=create)
    output.note(f"store: {store.path}")
    return store


def set_quota(store: Store, name: str, limit: Limit) -> Limits:
    if isinstance(limit, int) and any(h.gateway and h.user == name for h in Keyring(store).holders()):
        raise InvalidInput(
            f"{name!r} is a gateway, and holds no state itself; give an end user's name, {name}/NAME, "
            "or set everyone's default with `limits --max-user-bytes`"
        )
    return store.quota(name, limit)


@commands.command()
def add(
    name: Name,
    store: StoreDir = None,
    gateway: Annotated[
        bool, typer.Option("--gateway", help="For a front end that names its end users in a header.")
    ] = False,
) -> None:
    """Print a new user's key. It is shown only now."""
    checks.name(name, "a user's name")
    with _opened(store, create=True) as opened:
        keyring = Keyring(opened)
        is_first = not keyring.required()
        output.say(keyring.add(name, gateway=gateway))
        if is_first and name != DEFAULT_USER and opened.sessions(user=DEFAULT_USER, limit=1):
            output.note(
                f"the chats from before there were keys stay user {DEFAULT_USER}'s; `users adopt` hands them over"
            )


@commands.command()
def adopt(
    name: Name,
    sessions: Annotated[
        list[str] | None, typer.Argument(metavar="SESSION...", help="Only these; by default all.")
    ] = None,
    store: StoreDir = None,
    giver: Annotated[str, typer.Option("--from", metavar="NAME", help="Whose they are now.")] = DEFAULT_USER,
) -> None:
    """Hand sessions over to a user, with their state: by default all those from before there were keys."""
    with _opened(store) as opened:
        # A slip in the name would hide them.
        if name != DEFAULT_USER and not any(holder.speaks_for(name) for holder in Keyring(opened).holders()):
            raise InvalidInput(f"user {name!r} has no key; make one with `users add`")
        found = [opened.session(one, user=giver).name for one in dict.fromkeys(sessions or ())]
        found = found or [session.name for session in opened.sessions(user=giver, reverse=True)]
        if taken := {session.name for session in opened.sessions(user=name)}.intersection(found):
            raise InvalidInput(
                f"user {name!r} already has a session {min(taken)!r}; `rename` one of the two first"
            )
        with output.progress("handing over") as progress:
            for done, session in enumerate(found):
                progress(done, len(found))
                opened.hand_over(session, name, user=giver)
    output.say(output.one_line(f"handed {plural(len(found), 'session')} from {giver} to {name}"))


@commands.command()
def ls(store: StoreDir = None, as_json: Json = False) -> None:
    """List the users who have a key. A gateway's size includes its end users'."""
    with _opened(store) as opened:
        holders, required, stats = Keyring(opened).holders(), Keyring(opened).required(), opened.stats()
    sizes: Counter[str] = Counter()
    for holder in holders:
        for part in stats.usage:
            if part.user and holder.speaks_for(part.user):
                sizes[holder.user] += part.bytes
    quotas = {holder.user: stats.limits.quota_of(holder.user) for holder in holders}
    if as_json:
        return output.as_json(
            [output.fields_of(h) | {"bytes": sizes[h.user], "quota": quotas[h.user]} for h in holders]
        )
    if not holders:
        return output.note(
            "no users; " + ("keys are still required, until `users open`" if required else "no key is needed")
        )
    rows = [
        [
            f"{h.user} (gateway)" if h.gateway else h.user,
            format_size(sizes[h.user]),
            format_limit(quotas[h.user]) + (" each" if h.gateway and quotas[h.user] else ""),
            format_age(time.time() - h.created_at),
        ]
        for h in holders
    ]
    output.table(["USER", "SIZE", "QUOTA", "KEY MADE"], rows, right=["SIZE", "QUOTA"])


@commands.command()
def rotate(name: Name, store: StoreDir = None) -> None:
    """Print a new key for a user. The old one stops working."""
    with _opened(store) as opened:
        output.say(Keyring(opened).rotate(name))


@commands.command()
def quota(
    name: Name,
    size: Annotated[
        str, typer.Argument(metavar="SIZE", help="Such as 2GiB; `none` gives the store's default.")
    ],
    store: StoreDir = None,
) -> None:
    """Limit the state of a user, or of a gateway's end user: GATEWAY/NAME."""
    try:
        limit = options.size_limit(size)
    except InvalidInput as error:
        raise typer.BadParameter(str(error)) from None
    with _opened(store) as opened:
        limits = set_quota(opened, name, limit)
    output.say(output.one_line(f"quota of {name}: {format_limit(limits.quota_of(name))}"))


@commands.command()
def rm(
    name: Name,
    store: StoreDir = None,
    erase: Annotated[bool, typer.Option("--erase", help="Erase the user's sessions and state too.")] = False,
    yes: Yes = False,
) -> None:
    """Take away a user's key. Their sessions stay unless --erase is given."""
    if erase:
        output.confirm(f"Erase all sessions of user {name!r} for good?", yes=yes)
    with _opened(store) as opened:
        holder = Keyring(opened).remove(name)
        if erase:
            with remote.in_touch(opened):
                detail = opened.delete_user(name, end_users=holder.gateway).detail
            if detail:
                output.note(detail)
    output.say(
        output.one_line(f"removed {name}" + (" and their sessions" if erase else "; their sessions stay"))
    )


@commands.command("open")
def open_(store: StoreDir = None) -> None:
    """With no users left, serve the default user without a key again, on loopback only."""
    with _opened(store) as opened:
        Keyring(opened).open_up()
    output.say("no key is needed on loopback")
