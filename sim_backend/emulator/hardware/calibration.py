"""The TX quadrature calibration, and the conditions under which Analog Devices' driver (ad9361.c) runs it.

As users report, it sends a tone at full drive at the TX LO's frequency, regardless of the gain. A Pluto's device tree
lets the driver turn the LO on for it, so a powered-down radio transmits the tone too.
"""

from collections import deque
from collections.abc import Callable

from sim_backend.emulator.hardware.sysfs import AttributeFile, create_constant_file, reject_command
from sim_backend.waveform.hardware.radio import TransmitChain

RECALIBRATION_STEP_HZ = 100e6
"""In the `auto` mode, a larger frequency step of the TX LO triggers a calibration."""
MAX_LOGGED_BURSTS = 1000
MODES = ("auto", "manual", "manual_tx_quad")
OTHER_CALIBRATIONS = ("rf_dc_offs", "rssi_gain_step")


class Calibration:
    def __init__(self, chain: TransmitChain, send_burst: Callable[[], None]) -> None:
        self._chain, self._send_burst = chain, send_burst
        self._mode = "auto"
        self._auto_calibrated_hz = chain.carrier_hz
        """The carrier of the last calibration that a retune triggered. The driver tracks no other calibration."""
        self.bursts_hz: deque[float] = deque(maxlen=MAX_LOGGED_BURSTS)

    def create_files(self) -> dict[str, AttributeFile]:
        return {
            # In the `manual_tx_quad` mode, the driver appends the phase offset from the last calibration.
            "calib_mode": AttributeFile(
                lambda: self._mode + " 26" * (self._mode == "manual_tx_quad"), self._write_mode
            ),
            "calib_mode_available": create_constant_file(" ".join((*MODES, "tx_quad", *OTHER_CALIBRATIONS))),
        }

    def handle_baseband_change(self) -> None:
        """Calibrate, if the mode allows, after a change of the sample rate, the FIR filter or a bandwidth."""
        if self._mode != "manual_tx_quad":
            self._run_calibration()

    def handle_carrier_change(self) -> None:
        """In the `auto` mode, calibrate after a TX retune of more than `RECALIBRATION_STEP_HZ`."""
        if self._mode == "auto" and abs(self._chain.carrier_hz - self._auto_calibrated_hz) > RECALIBRATION_STEP_HZ:
            self._auto_calibrated_hz = self._chain.carrier_hz
            self._run_calibration()

    def _write_mode(self, text: str) -> None:
        if text in MODES:
            self._mode = text
        elif text.startswith("tx_quad"):
            self._run_calibration()
        elif text not in OTHER_CALIBRATIONS:
            reject_command()

    def _run_calibration(self) -> None:
        self.bursts_hz.append(self._chain.carrier_hz)
        self._send_burst()
