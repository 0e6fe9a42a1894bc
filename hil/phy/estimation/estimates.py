"""The estimates that a link retains from one lock to the next."""

from collections.abc import Sequence

import numpy as np

from hil.arrays import Ints
from hil.link import State, parts_of
from hil.phy.estimation.channel_tracker import ChannelTracker
from hil.phy.estimation.clock_tracker import OscillatorEstimates
from hil.phy.estimation.interference import InterferenceDetector
from hil.phy.estimation.iq_imbalance import ImageEstimator
from hil.phy.estimation.levels import Levels
from hil.serialization import from_stored, to_stored


class LinkEstimates:
    """The estimates at one carrier. A bench with several carriers has one instance for each."""

    def __init__(self, transmitter_count: int, states: Sequence[int]) -> None:
        self._states = self._allowed_states = states
        self.channel = ChannelTracker(transmitter_count, states[0])
        self.levels = Levels()
        self.oscillators = OscillatorEstimates.from_prior(transmitter_count)
        self.images = ImageEstimator.from_prior(transmitter_count)
        self.interference = InterferenceDetector()

    def restrict_states(self, masks: Sequence[int]) -> bool:
        """Limit the reference state and `sample_states` to `masks`, or remove the limit if the bench has none of them.

        Returns:
            Whether a state that was excluded is now allowed.
        """
        previous_states, self._allowed_states = self._allowed_states, self._states
        if masks:
            states = np.array(self._states)
            self._allowed_states = states[np.isin(parts_of(states)[0], masks)].tolist() or self._states
            if self.channel.reference_state not in self._allowed_states:
                self.channel.reference_state = self._allowed_states[0]
        return previous_states is not self._states and not set(self._allowed_states) <= set(previous_states)

    def sample_states(self, state_count: int) -> Ints:
        """Return the reference state and then a fixed pseudorandom sample of the others, up to `state_count` in all."""
        states, reference = np.array(self._allowed_states), self.channel.reference_state
        other_states = states[states != reference]
        shuffled_states = np.random.default_rng(0).permutation(other_states)
        return np.concatenate([[reference], shuffled_states])[:state_count]

    def get_state(self) -> State:
        return {
            "channel": self.channel.get_state(),
            "levels": to_stored(self.levels),
            "oscillators": to_stored(self.oscillators),
            "images": to_stored(self.images),
            "background": to_stored(self.interference),
        }

    def restore(self, state: State) -> None:
        self.channel.restore(state["channel"])
        self.levels, self.oscillators = (
            from_stored(Levels, state["levels"]),
            from_stored(OscillatorEstimates, state["oscillators"]),
        )
        self.images, self.interference = (
            from_stored(ImageEstimator, state["images"]),
            from_stored(InterferenceDetector, state["background"]),
        )
