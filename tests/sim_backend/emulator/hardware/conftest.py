import pytest

from tests.sim_backend.emulator.hardware.support import PHY


@pytest.fixture
def create_link(start_emulator, connect_client):
    """A factory of an emulator, tuned transmitter and receiver clients, and the ADC level of a half-scale sample."""

    def start_link(options=None, **overrides):
        emulator = start_emulator(options, **overrides)
        sender, receiver = connect_client(emulator.transmitters[0]).tune(), connect_client(emulator.receiver).tune()
        assert receiver.write(f"{PHY} OUTPUT altvoltage1 powerdown", 1) == 0
        return emulator, sender, receiver, 1024 * emulator.true_gains([0])[0, 0]

    return start_link
