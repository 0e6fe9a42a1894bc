"""`digital_sum` on the symbol bench and on simulated radios. The expected sums come from NumPy."""

from dataclasses import replace

import numpy as np
import pytest

import airsum
from hil.errors import BenchError, InputError
from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.summation import sum_vectors
from hil.link import TransmitterLostError
from hil.schemes.registry import make_scheme
from hil.updates import Dense
from sim_backend.symbol import SymbolBench, SymbolLink

# 20 devices without fading, at an SNR of 20 dB and with gain errors of -30 dB.
BENCH = {"backend": "symbol", "devices": 20, "max_power": 100, "csi_error_db": -30, "rician_factor": 1e6}
SCHEME = {"scheme.kind": "digital_sum"}
ROWS = np.random.default_rng(0).integers(256, size=(20, 8000), dtype=np.uint8)


def create_link(seed=0, **overrides):
    link = SymbolLink(SymbolBench(**BENCH | overrides), seed)
    link.begin_round(1)
    return link


def aggregate_rows(link, rows=ROWS, weights=None, **scheme_settings):
    weights = np.full(len(rows), 1 / len(rows)) if weights is None else weights
    return make_scheme({"kind": "digital_sum", **scheme_settings}).aggregate(
        Dense(rows.astype(float), np.arange(len(rows))), weights, link, np.random.default_rng(0)
    )


def modify_receptions(link, modify_reception):
    """Apply `modify_reception(reception, burst_index)` to each burst, and return the list of the original results."""
    send, receptions = link.send, []

    def send_modified(burst):
        receptions.append(send(burst))
        return modify_reception(receptions[-1], len(receptions) - 1)

    link.send = send_modified
    return receptions


def assert_exact(result, rows=ROWS):
    assert (result.fault, result.skipped) == (None, False)
    np.testing.assert_array_equal(np.rint(result.estimate * len(rows)), rows.sum(axis=0))


@pytest.mark.parametrize(
    "rows",
    [ROWS, np.tile(ROWS[0], (20, 1)), 255 * (ROWS > 127), np.full_like(ROWS, 255)],
    ids=["random", "identical", "extreme", "constant"],
)
def test_twenty_8_bit_rows_take_at_most_3_6_channel_uses_a_value(rows):
    result = sum_vectors(rows, BENCH, overrides=SCHEME)
    np.testing.assert_array_equal(result.values, rows.sum(axis=0, dtype=np.int64), strict=True)
    assert result.cost.channel_uses <= 3.6 * rows.shape[1]
    assert result.nmse_db == -300


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_every_integer_type_gives_its_exact_sum(dtype):
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows = np.array([[low, high, 0, high], [0, 0, low, low], [0, 0, 1, 0]], dtype=dtype)
    expected = [sum(map(int, column)) for column in rows.T]
    assert sum_vectors(rows, BENCH, overrides=SCHEME).values.tolist() == expected
    with airsum.connect(BENCH, scheme="digital_sum") as air:
        assert air.sum(rows, senders=[7, 2, 4]).tolist() == expected


@pytest.mark.parametrize("rows", [np.array([[0, 2**63 - 1], [0, 1]]), np.array([[0, -(2**63)], [0, -1]])])
def test_a_sum_that_overflows_64_bits_is_rejected(rows):
    with pytest.raises(InputError, match="column 1 overflows int64"):
        sum_vectors(rows, BENCH, overrides=SCHEME)


def test_zero_rows_have_a_zero_sum():
    rows = np.zeros((2, 1), dtype=int)
    assert sum_vectors(rows, BENCH, overrides=SCHEME).values.tolist() == [0]
    with airsum.connect(BENCH, scheme="digital_sum") as air:
        assert air.sum(rows).tolist() == [0]


def test_an_analog_scheme_estimates_the_sum_of_integers_in_floating_point():
    with airsum.connect(BENCH, scheme={"objective": "mse"}) as air:
        estimate = air.sum(ROWS)
    assert estimate.dtype == np.float64
    np.testing.assert_allclose(estimate, ROWS.sum(axis=0), rtol=0.1)


@pytest.mark.parametrize("bit_depth", [4, 8, 20])
def test_weighted_floats_have_only_the_predicted_rounding_error(bit_depth):
    rows, weights = np.random.default_rng(1).normal(size=(4, 4000)), np.array([0.1, 0.2, 0.3, 0.4])
    result = aggregate_rows(create_link(), rows, weights, bits=bit_depth)
    step = np.ptp(weights[:, None] * rows) / (2**bit_depth - 2)
    assert np.mean((result.estimate - weights @ rows) ** 2) == pytest.approx(4 * step**2 / 6, rel=0.1)
    assert result.predicted_error == pytest.approx(4 * step**2 / 6)


def test_a_better_channel_gets_a_larger_constellation_and_a_weak_one_gets_repetition():
    results = [aggregate_rows(create_link(max_power=power, csi_error_db=-60), ROWS[:4]) for power in (1e4, 100, 0.5)]
    for result in results:
        assert_exact(result, ROWS[:4])
    assert np.diff([result.metrics["digits_per_value"] for result in results]).min() > 0
    assert [result.metrics["repetitions"] > 1 for result in results] == [False, False, True]


def test_devices_take_turns_if_their_gain_errors_add_up_to_too_much():
    result = aggregate_rows(create_link(csi_error_db=-21), ROWS[:, :1000])
    assert_exact(result, ROWS[:, :1000])
    assert 1 < result.metrics["groups"] < 20


def test_mirrors_shorten_a_sum_in_fading():
    def count_channel_uses(mirror_count):
        links = (create_link(seed, rician_factor=0, mirrors={"count": mirror_count}) for seed in range(5))
        return sum(aggregate_rows(link, ROWS[:, :1000]).cost.channel_uses for link in links)

    assert count_channel_uses(8) < count_channel_uses(0) / 2


def test_gain_errors_6_db_above_the_plan_are_retransmitted_more_robustly():
    link = create_link(csi_error_db=-24)
    sound = link.sound
    link.sound = lambda *arguments: replace(sound(*arguments), gain_variance=np.full(20, 1e-3))
    result = aggregate_rows(link)
    assert_exact(result)
    assert result.metrics["failed_blocks"] > 0
    assert result.cost.resends > 0


def test_only_the_corrupted_block_is_sent_again():
    def corrupt_second_burst(reception, burst_index):
        if burst_index == 1:
            reception.values[100:900] = 0
        return reception

    link = create_link()
    receptions = modify_receptions(link, corrupt_second_burst)
    result = aggregate_rows(link)
    assert_exact(result)
    assert result.metrics["failed_blocks"] == result.cost.resends == 1
    assert receptions[-1].cost.channel_uses < receptions[1].cost.channel_uses / 3


@pytest.mark.parametrize("factor", [0, -1j], ids=["silence", "conjugate"])
def test_blocks_that_always_fail_give_no_estimate(factor):
    link = create_link()
    receptions = modify_receptions(
        link, lambda reception, _: replace(reception, values=factor * reception.values.conj())
    )
    result = aggregate_rows(link, ROWS[:3, :50], max_resends=2)
    assert result.skipped
    assert "failed their check in 3 attempts" in result.fault
    assert not result.estimate.any()
    assert result.cost.channel_uses == sum(reception.cost.channel_uses for reception in receptions)


@pytest.mark.parametrize("device_count", [2, 20])
def test_a_burst_in_which_one_device_was_silent_is_not_used(device_count):
    """The other rows are equal, so the correction of the common gain turns their sum into a valid codeword."""
    rows, link = np.vstack([ROWS[0, :500], np.tile(ROWS[1, :500], (device_count - 1, 1))]), create_link()
    send = link.send

    def send_without_device_0(burst):
        link.send = send
        return send(replace(burst, precoders=burst.precoders * (burst.payload.senders[:, None] > 0)))

    link.send = send_without_device_0
    result = aggregate_rows(link, rows)
    assert_exact(result, rows)
    assert result.cost.resends == 1


def test_a_lost_transmitter_restarts_the_sum_and_keeps_its_cost():
    def fail_second_burst(reception, burst_index):
        if burst_index == 1:
            raise TransmitterLostError("transmitter 3 is lost", reception.cost)
        return reception

    link = create_link()
    receptions = modify_receptions(link, fail_second_burst)
    result = aggregate_rows(link)
    assert_exact(result)
    assert result.cost.channel_uses == sum(reception.cost.channel_uses for reception in receptions)


def test_a_device_that_is_too_weak_is_left_out_of_a_mean_and_fails_a_sum():
    bench = {"devices": 3, "max_power": [100, 1e-9, 100]}
    result = aggregate_rows(create_link(**bench), ROWS[:3])
    np.testing.assert_array_equal(2 * result.estimate, ROWS[[0, 2]].sum(axis=0))
    np.testing.assert_allclose(result.arriving_weight, [1.5, 0, 1.5])
    with pytest.raises(BenchError, match="1 of 3 devices left out: device 1 is too weak"):
        sum_vectors(ROWS[:3], BENCH | bench, overrides=SCHEME)
    with airsum.connect(BENCH | bench, scheme="digital_sum") as air, pytest.raises(BenchError, match="too weak"):
        air.sum(ROWS[:3])


def test_a_restored_scheme_continues_identically():
    link = create_link(csi_error_db=None, rician_factor=0, max_power=1, mirrors={"count": 2})
    original, restored = (make_scheme({"kind": "digital_sum"}) for _ in range(2))
    updates, weights = Dense(ROWS[:3, :500] / 7, np.arange(3)), np.full(3, 1 / 3)

    def run_round(scheme, round_index):
        link.begin_round(round_index)
        return scheme.aggregate(updates, weights, link, np.random.default_rng(round_index))

    run_round(original, 1)
    restored.restore(original.state())
    expected, actual = run_round(original, 2), run_round(restored, 2)
    assert actual.cost == expected.cost
    np.testing.assert_array_equal(actual.estimate, expected.estimate)


@pytest.mark.slow
def test_simulated_radios_give_exact_sums():
    with airsum.connect(BUNDLED_CONFIG_DIRECTORY / "benches" / "waveform.yaml", scheme="digital_sum") as air:
        for rows in ROWS[:4], np.full((4, 3000), 255):
            np.testing.assert_array_equal(air.sum(rows), rows.sum(axis=0))


def test_the_manual_page_runs(run_manual_page, capsys):
    run_manual_page("docs/exact-sums.md")
    assert "holds the exact sum of all 20 rows" in capsys.readouterr().out
    np.testing.assert_array_equal(np.load("total.npy"), np.load("counts.npy").sum(axis=0), strict=True)
