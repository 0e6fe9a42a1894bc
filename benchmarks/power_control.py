"""The optimizer and the state selection, compared with the mirror paper's method, on its channel model.

usage: python -m benchmarks.power_control [--large]

`--large` adds state selection in large problems, compared with the search that bounds every exchange. It takes minutes.
"""

import math
import sys
import time
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from hil.power import alternating_plan, compute_optimal_mse, optimal_plan, select_states, selection
from tests.rayleigh import draw_rayleigh

DEVICE_COUNT = 20
LARGE_SHAPES = [(200, 256, 64), (1000, 4096, 1), (1000, 4096, 2)]
MEDIUM_SHAPES = [(80, 2048, 2), (80, 1024, 4), (40, 1024, 8), (60, 64, 20)]
"""(devices, states, phases)."""


def time_call(function, *arguments):
    """Return the result of `function(*arguments)` and its CPU seconds."""
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def compare_solvers(rng):
    times_s = [
        (time_call(optimal_plan, h)[1], time_call(alternating_plan, h)[1])
        for h in draw_rayleigh(rng, 500, DEVICE_COUNT, 4)
    ]
    optimal_s, alternating_s = np.mean(times_s, axis=0)
    print(
        f"4 phases: optimal_plan {optimal_s * 1e3:.2f} ms, Algorithm 1 {alternating_s * 1e3:.2f} ms, "
        f"ratio {optimal_s / alternating_s:.2f}"
    )
    print("  (target: 1 or less)")
    for max_power in (20.0, 1000.0):
        for phase_count in (2, 4, 8):
            channels = draw_rayleigh(rng, 300, DEVICE_COUNT, phase_count)
            paper_mse = np.mean([alternating_plan(gains, max_power).mse for gains in channels])
            min_mse = compute_optimal_mse(channels, max_power).mean()
            print(
                f"Mean MSE at power {max_power:g}, {phase_count} phases: optimum {min_mse:.4f}, "
                f"Algorithm 1 {paper_mse:.4f}"
            )


def compare_batch_with_loop(rng):
    for phase_count in (1, 2, 4):
        channels = draw_rayleigh(rng, 2000, DEVICE_COUNT, phase_count)
        plans, loop_s = time_call(list, map(optimal_plan, channels))
        batch, batch_s = time_call(optimal_plan, channels)
        difference = np.abs(batch.mse / [plan.mse for plan in plans] - 1).max()
        print(
            f"2,000 channels, {phase_count} phases: {batch_s * 1e3:.1f} ms as a batch, {loop_s / batch_s:.0f} times as "
            f"fast as a loop; the MSEs differ by {difference:.0e} at most"
        )


def evaluate_state_selection(rng):
    rows = []
    for gains in draw_rayleigh(rng, 200, DEVICE_COUNT, 256):
        selected_states, cpu_s = time_call(select_states, gains, 2)
        rows.append((optimal_plan(gains[:, selected_states]).mse, alternating_plan(gains[:, :2]).mse, cpu_s))
    min_mse, paper_mse, cpu_s = np.transpose(rows)
    print(f"2 of 256 states: mean MSE {min_mse.mean():.4f} chosen, {paper_mse.mean():.4f} by the paper's method,")
    print(f"  {paper_mse.mean() / min_mse.mean():.1f} times lower (target: 3 or more)")
    print(f"  chosen in {cpu_s.mean():.3f} s on average, {cpu_s.max():.3f} s at worst (target: under 0.5)")


def generate_channels(device_count, state_count, seed):
    """Yield Rayleigh fading, the same with up to 20 dB of path loss, and correlated states of rank 8."""
    rng = np.random.default_rng(seed)

    yield draw_rayleigh(rng, device_count, state_count)
    yield draw_rayleigh(rng, device_count, state_count) * 10 ** rng.uniform(-1, 0, (device_count, 1))
    yield draw_rayleigh(rng, device_count, 8) @ draw_rayleigh(rng, 8, state_count) / np.sqrt(8)


def time_selection(gains, phase_count, max_power):
    """Return the CPU seconds of `select_states`, and the MSE of its selection."""
    states, cpu_s = time_call(select_states, gains, phase_count, max_power)
    return cpu_s, compute_optimal_mse(gains[:, states], max_power)


def compare_searches(device_count, state_count, phase_count, thorough):
    rows = []
    for seed, max_power in enumerate((1.0, 20.0, 1000.0)):
        for gains in generate_channels(device_count, state_count, seed):
            with patch.multiple(selection, MAX_FULL_EXCHANGE_SIZE=math.inf, MAX_FULL_EXCHANGE_PHASES=math.inf):
                reference = time_selection(gains, phase_count, max_power) if thorough else (math.nan, math.nan)
            rows.append((*time_selection(gains, phase_count, max_power), *reference))
    cpu_s, mse, reference_s, reference_mse = np.transpose(rows)
    line = f"{device_count} devices, {phase_count} of {state_count} states: "
    line += f"median {np.median(cpu_s):.1f} s, worst {cpu_s.max():.1f} s"
    if thorough:
        line += f", {np.median(reference_s / cpu_s):.1f} times as fast as the thorough search"
        line += (
            f"; MSE against it: median {np.median(mse / reference_mse):.3f}, worst {(mse / reference_mse).max():.3f}"
        )
    print(line, flush=True)


def evaluate_large_selections():
    for shape in LARGE_SHAPES + MEDIUM_SHAPES:
        compare_searches(*shape, thorough=shape in MEDIUM_SHAPES)
    print("  (target for the first three: under 5 s)")


if __name__ == "__main__":
    threadpool_limits(1)
    generator = np.random.default_rng(0)
    compare_solvers(generator)
    evaluate_state_selection(generator)
    compare_batch_with_loop(generator)
    if "--large" in sys.argv:
        evaluate_large_selections()
