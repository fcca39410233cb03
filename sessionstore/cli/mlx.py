"""The command that runs mlx-lm's server."""

import signal

import typer

from sessionstore import Store
from sessionstore.cli import options
from sessionstore.store.results import DEFAULT_USER

commands = typer.Typer()


@commands.command("mlx-server", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def mlx_server(
    context: typer.Context, store: options.StoreDir = None, user: options.User = DEFAULT_USER
) -> None:
    """Run mlx-lm's own server, with the store as its prompt cache. All other options, such as --model, are mlx-lm's."""
    from sessionstore.adapters.mlx.server import serve

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The last saves are then finished.
    with Store(options.store_path(store)) as opened:
        serve(opened, user, context.args)
