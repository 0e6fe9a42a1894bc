import subprocess
import sys

import pytest

from mirror_controller import SerialBank
from sim_backend.mirror_board import InProcessBank, SimulatedBoard
from sim_backend.testing.mirror_contract import MirrorBankContract, TestConnectedBank  # noqa: F401

needs_simavr = pytest.mark.needs("gcc", "libsimavr-dev")


class TestInProcessBank(MirrorBankContract):
    @pytest.fixture(params=[1, 16])
    def bank(self, request):
        return InProcessBank(request.param)

    @pytest.fixture
    def read_mask(self, bank):
        return lambda: bank.mask


@needs_simavr
class TestFirmware(MirrorBankContract):
    @pytest.fixture(params=[1, 16])
    def board(self, request):
        with SimulatedBoard(request.param) as board:
            yield board

    @pytest.fixture
    def bank(self, board):
        with SerialBank(board.port) as bank:
            yield bank

    @pytest.fixture
    def read_mask(self, board):
        return lambda: board.pins


def run_shipped_suite(working_directory, *options):
    command = [sys.executable, "-m", "pytest", "-q", "--pyargs", "sim_backend.testing.mirror_contract", *options]
    return subprocess.run(
        [*command, "-p", "no:cacheprovider"], cwd=working_directory, capture_output=True, text=True
    ).stdout


@needs_simavr
def test_suite_runs_on_the_port_given_as_an_option(airsum_simulated_board, tmp_path):
    assert "7 passed in" in run_shipped_suite(tmp_path, "--airsum-mirror-port", airsum_simulated_board.port)


@pytest.mark.slow
def test_suite_detects_a_stuck_bit_in_a_custom_bank(tmp_path):
    (tmp_path / "bench.yaml").write_text("mirrors: {count: 4, driver: 'lab:StuckBank'}")
    (tmp_path / "lab.py").write_text(
        "class StuckBank:\n"
        "    mirror_count = 4\n"
        "    def apply(self, mask): self.mask = mask & 0b0111\n"
        "    def read_mask(self): return self.mask\n"
    )
    output = run_shipped_suite(tmp_path, "--airsum-mirror-bench=bench.yaml", "--tb=no")
    assert "3 failed, 4 passed in" in output
