"""The `airsum` command."""

import importlib
import os
import pkgutil
import signal
import sys

import typer

import hil.cli.commands
from hil.errors import AirsumError
from hil.shutdown import register_fast_shutdown
from mirror_controller import MirrorError


def build_app() -> typer.Typer:
    """Return the Typer application, with one command for each module in `hil.cli.commands`."""
    app = typer.Typer(
        help="Federated learning over the air, on simulated or physical radios.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Typer's Rich layout shows every flag as taking a <bool> argument.
    )
    for _, name, _ in pkgutil.iter_modules(hil.cli.commands.__path__):
        command = importlib.import_module(f"hil.cli.commands.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    # PyTorch's threads would otherwise busy-wait, which is ten times as slow if another process occupies a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # These signals terminate immediately by default. KeyboardInterrupt mutes the radios and saves a checkpoint first.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    register_fast_shutdown()
    try:
        build_app()()
    except (AirsumError, MirrorError, OSError) as error:
        print("airsum:", "; ".join([str(error), *getattr(error, "__notes__", [])]), file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
