"""Commands that give and take the server's keys."""

import time
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from sessionstore import InvalidInput, Store
from sessionstore.cli import options, output
from sessionstore.cli.options import Json, StoreDir, Yes
from sessionstore.common import checks
from sessionstore.common.units import format_age, format_limit, format_size
from sessionstore.results import Limit, Limits

if TYPE_CHECKING:
    from sessionstore.keyring import Keyring

commands = typer.Typer(name="users", help="Manage who may use the server. Changes take effect at once.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")]


def _opened(given: str | None, *, create: bool = False) -> Store:
    store = Store(options.store_path(given), create=create)
    output.note(f"store: {store.path}")
    return store


def _keyring(store: Store) -> "Keyring":
    from sessionstore.keyring import Keyring

    return Keyring(store)


def set_quota(store: Store, name: str, limit: Limit) -> Limits:
    if isinstance(limit, int) and any(h.gateway and h.user == name for h in _keyring(store).holders()):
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
        output.say(_keyring(opened).add(name, gateway=gateway))


@commands.command()
def ls(store: StoreDir = None, as_json: Json = False) -> None:
    """List the users who have a key. A gateway's size includes its end users'."""
    from sessionstore.keyring import space_of

    with _opened(store) as opened:
        holders, required, stats = _keyring(opened).holders(), _keyring(opened).required(), opened.stats()
    sizes: Counter[str] = Counter()
    for holder in holders:
        for part in stats.usage:
            is_end_user = holder.gateway and (part.user or "").startswith(space_of(holder.user, ""))
            sizes[holder.user] += part.bytes * (part.user == holder.user or is_end_user)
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
            h.user + " (gateway)" * h.gateway,
            format_size(sizes[h.user]),
            format_limit(quotas[h.user]) + " each" * bool(h.gateway and quotas[h.user]),
            format_age(time.time() - h.created_at),
        ]
        for h in holders
    ]
    output.table(["USER", "SIZE", "QUOTA", "KEY MADE"], rows, right=["SIZE", "QUOTA"])


@commands.command()
def rotate(name: Name, store: StoreDir = None) -> None:
    """Print a new key for a user. The old one stops working."""
    with _opened(store) as opened:
        output.say(_keyring(opened).rotate(name))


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
    from sessionstore.keyring import space_of

    if erase:
        output.confirm(f"Erase all sessions of user {name!r} for good?", yes=yes)
    with _opened(store) as opened:
        holder = _keyring(opened).remove(name)
        if erase:
            known = {part.user or "" for part in opened.stats().usage} | {
                found.user for found in opened.sessions()
            }
            for user in [
                name,
                *(user for user in known if holder.gateway and user.startswith(space_of(name, ""))),
            ]:
                if detail := opened.delete_user(user).detail:
                    output.note(detail)
    output.say(
        output.one_line(f"removed {name}" + (" and their sessions" if erase else "; their sessions stay"))
    )


@commands.command("open")
def open_(store: StoreDir = None) -> None:
    """With no users left, serve the default user without a key again, on loopback only."""
    with _opened(store) as opened:
        _keyring(opened).open_up()
    output.say("no key is needed on loopback")
