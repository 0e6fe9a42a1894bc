"""Combining two receive channels into one stream, with a beam that is switched together with the mirrors.

The rest of the physical layer treats a beam as another state, which is sounded, tracked and equalized as usual.
"""

from collections import deque

import numpy as np

from hil.arrays import Complexes, Ints
from hil.link import State, parts_of, state_of
from hil.phy.estimation.interference import FULL_SCALE
from hil.radios.rig import Mirrors
from hil.radios.streams import ArrayReceiver

ANGLE_STEP_COUNT = 1024
"""A beam is `(cos a, sin a exp(jb))`, with a and b quantized to this many steps. The quantization error is -55 dB."""


def encode_beam_states(masks: Ints, beams: Complexes) -> Ints:
    """Return the states for `masks` and `beams`, (states, 2). Each beam's first weight must be real and nonnegative."""
    tilt_index = np.rint(np.arctan2(*np.abs(beams.T[::-1])) / (np.pi / 2) * ANGLE_STEP_COUNT).astype(int)
    angle_index = np.rint(np.angle(beams[:, 1]) / (2 * np.pi) * ANGLE_STEP_COUNT).astype(int) % ANGLE_STEP_COUNT
    return state_of(masks, antennas=2 + tilt_index * ANGLE_STEP_COUNT + angle_index)


def _decode_conjugate_weights(antenna: int) -> Complexes:
    """Return the conjugate weights for a state's `antenna` index, which encodes one of the two antennas or a beam."""
    tilt_index, angle_index = (antenna * ANGLE_STEP_COUNT, 0) if antenna < 2 else divmod(antenna - 2, ANGLE_STEP_COUNT)
    tilt_rad = np.pi / 2 * tilt_index / ANGLE_STEP_COUNT
    return np.array(
        [np.cos(tilt_rad), np.sin(tilt_rad) * np.exp(-2j * np.pi * angle_index / ANGLE_STEP_COUNT)], dtype=np.complex64
    )


class Beamformer:
    """Acts as both the receiver and the mirrors of a rig, so that a beam switches with the mirror state."""

    def __init__(self, receiver: ArrayReceiver, mirrors: Mirrors | None) -> None:
        self._receiver, self._mirrors = receiver, mirrors
        self.name = receiver.name
        self.mirror_count = mirrors.mirror_count if mirrors else 0
        self._started_read_count = 0
        """The number of reads that have started."""
        self._switches = deque([(0, 0)])
        """The first block number and the antenna index of the state that is being read, and of the later states."""

    def apply(self, mask: int) -> None:
        """Switch to the state `mask`. Blocks that are already captured keep the previous beam and mirror state."""
        masks, _, antennas = parts_of(np.array(mask))
        if self._mirrors:
            self._mirrors.apply(int(masks))
        # With this evaluation order, a concurrent read can make the switch one block late, but never early.
        self._switches.append((self._receiver.backlog() + self._started_read_count, int(antennas)))

    def read(self) -> Complexes:
        block_number = self._started_read_count
        self._started_read_count += 1
        block = self._receiver.read_antennas()
        while len(self._switches) > 1 and self._switches[1][0] <= block_number:
            self._switches.popleft()
        antenna = self._switches[0][1]
        if antenna < 2:
            return np.ascontiguousarray(block[:, antenna])
        samples: Complexes = block @ _decode_conjugate_weights(antenna)
        # Pass clipped samples through, because combining the channels would hide the clipping.
        clipped_indices, component_indices = np.nonzero(np.abs(block.view(np.float32)) >= FULL_SCALE)
        samples[clipped_indices] = block[clipped_indices, component_indices // 2]
        return samples

    def backlog(self) -> int:
        return self._receiver.backlog()

    def overflowed(self) -> bool:
        return self._receiver.overflowed()

    def flush(self) -> None:
        self._started_read_count += self._receiver.backlog()
        self._receiver.flush()

    def get_state(self) -> State:
        return {"begun": self._started_read_count, "switches": [list(switch) for switch in self._switches]}

    def restore(self, state: State) -> None:
        self._started_read_count, self._switches = (
            state["begun"],
            deque((first_block, antenna) for first_block, antenna in state["switches"]),
        )
