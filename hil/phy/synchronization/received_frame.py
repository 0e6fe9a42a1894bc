"""A received frame, with the corrections that it was sent with and the estimates made from it."""

from dataclasses import dataclass

from hil.arrays import Complexes, Floats, Numbers
from hil.phy.estimation.interference import FrameQuality
from hil.phy.estimation.pilot_fit import PilotFit
from hil.phy.io.device.commands import Correction
from hil.phy.io.mirror_switcher import Dwell
from hil.phy.waveform.frame import PILOT_SYMBOLS


@dataclass(frozen=True)
class ReceivedFrame:
    frame_number: int
    samples: Complexes
    """The samples after cancellation of the receiver's I/Q image."""
    grid: Complexes
    """(symbols, tones), unscrambled."""
    quality: FrameQuality
    correction: Correction | None
    """None if the frame was not transmitted completely under this lock."""
    dwell: Dwell | None
    """None during a mirror switch."""
    fit: PilotFit | None = None
    """None if the frame was not tracked."""
    gain_jump_mask: Numbers | None = None
    """True for each transmitter whose gain magnitude jumped. None unless all transmitters' pilots were received."""

    def compute_carrier_angles(self) -> tuple[Floats, Floats]:
        """Return a tracked frame's uncorrected carrier angles in radians and their variances.

        Both are (transmitters, pilot symbols).
        """
        assert self.fit is not None
        assert self.correction is not None
        return self.correction.compute_angles_rad(PILOT_SYMBOLS) + self.fit.angles_rad, self.fit.angle_variance_rad2
