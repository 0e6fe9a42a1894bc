import pytest

from benchmarks.mirror_soak import run_soak_test
from mirror_controller.serial_bank import TIMEOUT_S


@pytest.mark.needs("gcc", "libsimavr-dev")
def test_ten_thousand_commands_on_a_noisy_line_cause_no_undetected_error():
    counts = run_soak_test(10_000, seed=0)

    assert counts.returned_on_wrong_pins == 0
    assert counts.unasked_masks == 0
    assert counts.unreported_resets == counts.false_alarms == 0
    assert counts.longest_call_s < TIMEOUT_S + 0.02  # Simulated time; the last read may run 10 ms over.
    assert counts.returned > 9000
    assert counts.state_lost > 100
    assert counts.timed_out > 10
