"""The emulated IIO devices' names, and a test signal."""

import numpy as np

PHY, DAC, ADC = "ad9361-phy", "cf-ad9361-dds-core-lpc", "cf-ad9361-lpc"
HALF_SCALE = np.full(1024, 2**14)


def transmit_cyclic(emulator, sender, samples):
    assert sender.send_command(f"OPEN {DAC} {len(samples)} 00000003 CYCLIC") == 0
    assert sender.push(samples) == 0
    emulator.advance(0.002)
