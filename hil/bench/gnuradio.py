"""`backend: gnuradio`: radios or a channel model inside a running GNU Radio flowgraph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from hil.bench.mirrors import MirrorSettings
from hil.bench.settings import RigBench
from hil.radios.gnuradio.bridge import open_streams
from hil.radios.gnuradio.settings import FlowgraphSettings
from hil.radios.gnuradio.streams import ChannelReceiver
from hil.radios.rig import Rig


class GnuRadioBench(RigBench, FlowgraphSettings):
    tunable: ClassVar[bool] = False  # The flowgraph sets the carrier frequency.

    backend: Literal["gnuradio"] = "gnuradio"
    mirrors: MirrorSettings | None = None
    """If omitted, the bench has one mirror state."""

    @model_validator(mode="after")
    def _validate_mirrors_run_in_real_time(self) -> Self:
        if self.mirrors and self.mirrors.count and self.paced_by_host:
            raise ValueError("mirrors: a board cannot switch a channel model; leave this key out")
        return self

    @contextmanager
    def open(self, seed: int) -> Iterator[Rig]:
        # Open the streams first: opening the serial port resets the board, which another run could be using.
        # Also close them first, since a failed board is slow to close.
        with ExitStack() as board_stack, open_streams(self) as (transmitters, receiver):
            mirrors = board_stack.enter_context(self.mirrors.open_for_run()) if self.mirrors else None
            yield Rig(
                "gnuradio" if self.simulated else "bench",
                transmitters,
                receiver,
                mirrors,
                clock=receiver if isinstance(receiver, ChannelReceiver) else None,
            )
