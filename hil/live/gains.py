"""The page's tables of each radio's gain in each mirror state, one for each carrier and antenna."""

from collections.abc import Sequence

import numpy as np

from hil.arrays import Complexes, Floats, Ints, compute_power
from hil.link import Burst, LinkInfo, Sounding, parts_of, state_of
from hil.live.publisher import PageUpdate
from hil.radios.settings import MAX_TRANSMITTERS

MAX_COLUMNS = 16


def describe_receiver(carrier_hz: float | None, antenna: int, antenna_count: int) -> str:
    """Return a label with `carrier_hz`, unless it is None, and `antenna`, if there are several.

    An `antenna` of `antenna_count` or more denotes a beam.
    """
    labels = [] if carrier_hz is None else [f"{carrier_hz / 1e6:.10g} MHz"]
    if antenna_count > 1:
        labels.append(f"antenna {antenna}" if antenna < antenna_count else "both antennas")
    return ", ".join(labels)


def _average_over_subcarriers(states: Ints, gains: Complexes, noise_powers: Floats) -> tuple[Ints, Complexes, Floats]:
    """Return one state for each mask and carrier, its RMS gains over the subcarriers, and its noise power.

    The antenna field of `states` indexes the coefficients in `gains`, (states, radios). The rows of
    `LinkInfo.subcarrier_basis` are orthogonal, and scaled so that the coefficients have the subcarriers' mean power.
    """
    masks, carriers, _ = parts_of(states)
    band_states, band_indices, counts = np.unique(state_of(masks, carriers), return_inverse=True, return_counts=True)
    powers = np.zeros((len(band_states), gains.shape[1]))
    np.add.at(powers, band_indices, compute_power(gains))
    return band_states, np.sqrt(powers / counts[:, None]) + 0j, np.bincount(band_indices, noise_powers) / counts


class GainTable:
    """The run's thread only stores the link's results. The publisher's thread calls the `build_` methods."""

    def __init__(self, info: LinkInfo, caption: str = "") -> None:
        self._info, self._caption = info, caption
        self.row_count = min(info.transmitters, MAX_TRANSMITTERS)
        self._columns: dict[int, tuple[Complexes, float]] = {}
        """The gains, (row_count,), and the noise power of each sounded state."""
        self._last_burst: tuple[Ints, Complexes | None] = np.empty(0, dtype=int), None
        """The last burst's states, (phases,), and its beams, (phases, antennas), if it had any."""

    def add_sounding(self, sounding: Sounding) -> None:
        states, gains = sounding.states, sounding.gains[: self.row_count].T.copy()
        noise_powers = np.broadcast_to(sounding.noise_power * sounding.relative_noise, len(gains))
        if self._info.subcarriers > 1:
            states, gains, noise_powers = _average_over_subcarriers(states, gains, noise_powers)
        columns = self._columns.copy()
        if sounding.lost:  # The lost transmitters' gains from earlier soundings are invalid too.
            is_present = ~np.isin(np.arange(self.row_count), sounding.lost)
            columns = {state: (column * is_present, noise) for state, (column, noise) in columns.items()}
        columns.update(zip(states.tolist(), zip(gains, noise_powers.tolist(), strict=True), strict=True))
        self._columns = columns

    def add_burst(self, burst: Burst) -> None:
        self._last_burst = burst.states, burst.beams.weights if burst.beams else None

    def clear(self) -> None:
        self._columns = {}

    def build_last_phase(self) -> PageUpdate:
        """Return the state of the last burst's last phase, and each radio's SNR in it at full power."""
        info, columns, (states, beams) = self._info, self._columns, self._last_burst
        if not len(states):
            return {}
        mask, carrier, antenna = map(int, parts_of(states[-1]))
        antennas = np.array([antenna]) if beams is None else np.arange(info.antennas)
        sounded_columns = [columns[state] for state in state_of(mask, carrier, antennas).tolist() if state in columns]
        if len(sounded_columns) < len(antennas):
            return {}
        gains = np.array([column for column, _ in sounded_columns])
        combined_gains = gains[0] if beams is None else beams[-1].conj() @ gains
        with np.errstate(divide="ignore", invalid="ignore"):
            snr = np.abs(combined_gains) ** 2 * info.max_power[: self.row_count] / sounded_columns[0][1]
            snr_db = 10 * np.log10(snr)
        receiver = self._describe_receiver(carrier, antenna if beams is None else info.antennas)
        return {"radios": {"snr_db": snr_db.round(1)}, "mask": mask, "receiver": receiver}

    def build_tables(self) -> PageUpdate | None:
        """Return one table per carrier and antenna, with the masks in use and others up to `MAX_COLUMNS`."""
        columns = self._columns
        if not columns:
            return None
        used_states = [state for state in self._get_used_states() if state in columns]
        masks, carriers, antennas = parts_of(np.array([*used_states, *sorted(columns)]))
        sounded_masks = list(dict.fromkeys(masks.tolist()))
        shown_masks = sorted(sounded_masks[:MAX_COLUMNS])
        receivers = sorted(set(zip(carriers.tolist(), antennas.tolist(), strict=True)))
        states = [state_of(np.array(shown_masks), *receiver).tolist() for receiver in receivers]
        empty_column = np.zeros(self.row_count, dtype=complex), 0.0
        powers = np.abs([[columns.get(state, empty_column)[0] for state in row] for row in states]).astype(float) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            gains_db = 10 * np.log10(powers * np.count_nonzero(powers) / powers.sum())
        tables = [
            {
                "receiver": self._describe_receiver(*receiver),
                "used": [state in used_states for state in row],
                "db": table_db.T.round(),
            }
            for receiver, row, table_db in zip(receivers, states, gains_db, strict=True)
        ]
        return {"caption": self._caption, "masks": shown_masks, "sounded": len(sounded_masks), "tables": tables}

    def _get_used_states(self) -> Sequence[int]:
        states, beams = self._last_burst
        if beams is not None:
            masks, carriers, _ = parts_of(states[:, None])
            states = state_of(masks, carriers, np.arange(self._info.antennas)).ravel()
        return list(states.tolist())

    def _describe_receiver(self, carrier: int, antenna: int) -> str:
        info = self._info
        label = describe_receiver(info.carriers_hz[carrier] if info.carriers > 1 else None, antenna, info.antennas)
        band_label = f"mean of {info.subcarriers} subcarriers" if info.subcarriers > 1 else ""
        return ", ".join(filter(None, [label, band_label]))
