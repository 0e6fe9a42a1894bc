"""`airsum mirror`."""

from typing import Annotated

import typer

from hil.errors import InputError
from mirror_controller import BoardInfo, SerialBank, flash, parse_mask

SLOW_ROUND_TRIP_S = 0.01

command = typer.Typer(no_args_is_help=True)


@command.callback()
def store_port(
    context: typer.Context,
    port: Annotated[
        str | None, typer.Option("--port", metavar="PORT", help="The board's serial port, such as /dev/ttyUSB0.")
    ] = None,
) -> None:
    """Inspect, switch or flash the mirror board."""
    context.obj = port


def _require_port(context: typer.Context) -> str:
    # Checked here so that `airsum mirror set --help` needs no port.
    if not context.obj:
        raise InputError(f"--port is required, as in `airsum mirror --port /dev/ttyUSB0 {context.info_name}`")
    return str(context.obj)


def _print_board(info: BoardInfo) -> None:
    print(f"model       {info.model}")
    print(f"board id    {info.board_id}")
    print(f"firmware    {info.firmware_version}, protocol {info.protocol_version}")
    print(f"mirrors     {info.mirror_count}")


def _print_mask(mask: int) -> None:
    mirrors_on = [str(mirror) for mirror in range(mask.bit_length()) if mask >> mirror & 1]
    print(f"mask        {mask:04X} (on: {', '.join(mirrors_on) or 'none'})")


@command.command("info")
def show_info(context: typer.Context) -> None:
    """Show the board's identity, its mask and the round-trip time."""
    with SerialBank(_require_port(context)) as bank:
        _print_board(bank.info)
        _print_mask(bank.read_mask())
        round_trip_s = bank.measure_round_trip_s()
    hint = " (slow: on an FTDI adapter, set latency_timer to 1)" if round_trip_s > SLOW_ROUND_TRIP_S else ""
    print(f"round trip  {round_trip_s * 1e3:.1f} ms{hint}")


@command.command("set", context_settings={"ignore_unknown_options": True})
def set_mask(
    context: typer.Context,
    mask: Annotated[str, typer.Argument(help="Bit 0 is mirror 0. Hexadecimal (A5C3, 0x5) or binary (0b101).")],
    inverted: Annotated[
        list[int] | None,
        typer.Option(metavar="MIRROR", help="A mirror that is on while its output is low; repeatable."),
    ] = None,
) -> None:
    """Switch the mirrors. They keep the state after the command ends."""
    requested_mask = parse_mask(mask)
    with SerialBank(_require_port(context), inverted=inverted or ()) as bank:
        bank.apply(requested_mask)
    _print_mask(requested_mask)


@command.command("flash")
def flash_board(
    context: typer.Context,
    count: Annotated[int | None, typer.Option(help="The mirror count; 16 on a new board.")] = None,
    board_id: Annotated[str | None, typer.Option(help="A name of up to 8 letters and digits.")] = None,
    baud: Annotated[int | None, typer.Option(help="The bootloader's baud rate; by default 115200, then 57600.")] = None,
) -> None:
    """Write the firmware to an Arduino Uno or Nano with avrdude, and check that it responds."""
    _print_board(flash(_require_port(context), count=count, board_id=board_id, baud=baud))
