"""The two ways in which `survey` and `sweep` move the antennas: a shell command, or a prompt."""

import subprocess
from collections.abc import Callable
from functools import partial

from hil.errors import AirsumError, BenchError, InputError

ASK = "ask"
"""The value of `--move` that prompts instead of running a command."""
PLACEMENT_FIELD = "{placement}"


def create_move_callback(move: str | None) -> Callable[[int], None] | None:
    """Return the function that takes a placement's index and performs `move`, the value of `--move`."""
    if move is None:
        return None
    if not move.strip():
        raise InputError(f"--move: expected a command or the word {ASK}; found an empty string")
    return prompt_for_move if move == ASK else partial(_run_move_command, move)


def _run_move_command(template: str, placement_index: int) -> None:
    command_line = template.replace(PLACEMENT_FIELD, str(placement_index))
    if exit_status := subprocess.run(command_line, shell=True, check=False).returncode:
        raise BenchError(f"the antennas may not have moved: `{command_line}` exited with status {exit_status}")


def prompt_for_move(placement_index: int) -> None:
    try:
        input(
            f"Move the antennas half a wavelength or more for placement {placement_index + 1}, "
            "step back, and press Enter. "
        )
    except EOFError:
        print()
        raise AirsumError(
            "stdin closed before the antenna move was confirmed; use a terminal, or pass --move with a command"
        ) from None
