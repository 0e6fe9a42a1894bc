import numpy as np
import pytest

from hil.phy.estimation.clock_tracker import OscillatorEstimates
from hil.phy.io.latency import LatencyController
from hil.radios.settings import RadioSettings

SETTINGS = RadioSettings(carrier_hz=915e6)


def simulate_stalls(phase_noise, can_stall=True):
    controller = LatencyController(SETTINGS, can_stall=can_stall)
    for time_s in range(10):
        controller.increase_latency(time_s, OscillatorEstimates(np.full(4, phase_noise), np.zeros(4)))
    return controller, controller.lead_frames * SETTINGS.block_s


@pytest.mark.parametrize(("phase_noise", "latency_s"), [(1e-3, 0.15), (0.38, 0.06), (2.5, 0.033), (50, 0.15)])
def test_stalls_increase_latency_up_to_the_phase_noise_limit(phase_noise, latency_s):
    """The phase noises are those of a shared clock, stock clocks at 915 MHz and 2.4 GHz, and incoherent clocks."""
    assert simulate_stalls(phase_noise)[1] == pytest.approx(latency_s, abs=0.005)


def test_latency_is_constant_in_virtual_time():
    assert simulate_stalls(1e-3, can_stall=False)[0].lead_frames == SETTINGS.lead_blocks


def test_latency_decreases_gradually_without_stalls():
    controller, _ = simulate_stalls(0.38)
    lead_frame_counts = [controller.decrease_latency(time_s) or controller.lead_frames for time_s in range(10, 400)]
    assert lead_frame_counts[60] > lead_frame_counts[-1] == SETTINGS.lead_blocks
