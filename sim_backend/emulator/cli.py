"""The `airsum-emulate` command: serves a bench, or sends a control command to a running emulator."""

import gc
import json
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from hil.errors import AirsumError, InputError
from hil.settings.files import parse_assignments
from mirror_controller import MirrorError
from sim_backend.emulator import bench_file
from sim_backend.emulator.control import RemoteControl

app = typer.Typer(
    help="Emulated Plutos and a mirror board on loopback. Without a command name, the command is serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Typer's Rich layout shows every flag as taking a <bool> argument.
)

PlutoBenchPath = Annotated[
    Path,
    typer.Argument(metavar="PLUTO_BENCH", help="The bench file that the running emulator wrote to its --write path."),
]
RadioName = Annotated[str, typer.Argument(help="A transmitter's index, counted from 0, or the word receiver.")]


@app.command()
def serve(
    bench_path: Annotated[
        Path,
        typer.Argument(metavar="WAVEFORM_BENCH", help="The bench file that defines the radios, channel and faults."),
    ],
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--write", metavar="PLUTO_BENCH", help="The Pluto bench file to write once the radios accept connections."
        ),
    ] = None,
    remote_directory: Annotated[
        Path | None,
        typer.Option(
            "--write-remote",
            metavar="DIR",
            help="The directory for a remote bench's server.yaml, each device's file, and their keys.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of WAVEFORM_BENCH.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the channel, the oscillators and the noise.")] = 0,
    lock_step: Annotated[
        bool, typer.Option("--lock-step", help="Pause simulated time until clients supply or read their samples.")
    ] = False,
    shared_receiver: Annotated[
        bool, typer.Option("--shared-receiver", help="Use one Pluto as both transmitter 0 and the receiver.")
    ] = False,
    first_port: Annotated[
        int | None,
        typer.Option(
            "--port", min=1, max=65500, help="The receiver's TCP port; transmitters use the next consecutive ports."
        ),
    ] = None,
) -> None:
    """Serve a waveform bench as Plutos, until SIGINT or SIGTERM."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # A shell starts its background jobs with SIGINT ignored.
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        if not (output_path or remote_directory):
            raise InputError("give --write PLUTO_BENCH, or --write-remote DIR for a computer for each radio")
        if output_path:
            bench_file.validate_destination(output_path)

        from hil.bench.settings import load_bench
        from sim_backend.emulator.emulator import Emulator
        from sim_backend.emulator.remote_files import write_remote_files

        settings = load_bench(bench_path, parse_assignments(assignments or []))
        with Emulator(
            settings, seed=seed, lock_step=lock_step, shared_receiver=shared_receiver, first_port=first_port
        ) as emulator:
            gc.freeze()  # A garbage collection that traversed every imported module would stall the streams.
            written_paths = write_remote_files(emulator, remote_directory) if remote_directory else []
            written_paths += [emulator.write(output_path)] if output_path else []
            print(f"receiver       {emulator.receiver.uri}")
            for index, pluto in enumerate(emulator.transmitters):
                print(f"transmitter {index:<3}{pluto.uri}")
            if emulator.board:
                print(f"mirror board   {emulator.board.port}")
            pacing = "in lock-step" if lock_step else "by the wall clock"
            print(f"Wrote {', '.join(map(str, written_paths))}. Serving {pacing}; Ctrl-C stops.", flush=True)
            while True:
                time.sleep(1)  # Short sleeps, because a signal delivered to another thread does not interrupt this one.


@app.command()
def move(pluto_bench_path: PlutoBenchPath, placement: Annotated[int | None, typer.Argument(min=0)] = None) -> None:
    """Move the antennas to a placement, by default the next."""
    print(f"placement {RemoteControl(pluto_bench_path).move_antennas(placement)}")


@app.command()
def plant(
    pluto_bench_path: PlutoBenchPath,
    kind: Annotated[str, typer.Argument(help="The fault kind, such as slip, clipping or dead_antenna.")],
    assignments: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The fault's parameters, such as radio=1.")
    ] = None,
) -> None:
    """Inject a fault."""
    RemoteControl(pluto_bench_path).plant({"kind": kind} | parse_assignments(assignments or []))


@app.command()
def repair(pluto_bench_path: PlutoBenchPath) -> None:
    """End every fault."""
    RemoteControl(pluto_bench_path).repair()


@app.command()
def unplug(pluto_bench_path: PlutoBenchPath, radio: RadioName) -> None:
    """Unplug a radio."""
    RemoteControl(pluto_bench_path).unplug(radio)


@app.command()
def replug(pluto_bench_path: PlutoBenchPath, radio: RadioName) -> None:
    """Reconnect an unplugged radio. It starts in its power-up state."""
    RemoteControl(pluto_bench_path).replug(radio)


@app.command()
def status(pluto_bench_path: PlutoBenchPath) -> None:
    """Print the simulated time, the active faults and which radios are transmitting, as JSON."""
    print(json.dumps(RemoteControl(pluto_bench_path).status(), indent=2))


def main() -> None:
    argv = sys.argv[1:]
    command_names = [command.callback.__name__ for command in app.registered_commands if command.callback]
    if argv and argv[0] not in (*command_names, "--help"):
        argv.insert(0, "serve")
    try:
        app(argv)
    except (AirsumError, MirrorError, OSError) as error:
        print("airsum-emulate:", error, file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
