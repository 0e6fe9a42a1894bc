"""Frequency of each verdict on simulated gains with known correlation. The tests run the same cases."""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from hil.arrays import Complexes, Floats
from hil.channel.independence.effective_samples import compute_effective_count
from hil.channel.independence.samples import Samples
from hil.channel.independence.validity import assess_validity
from hil.channel.independence.verdict import assess_independence
from hil.channel.survey import Survey
from hil.seeds import create_rng
from tests.rayleigh import draw_rayleigh

Rng = np.random.Generator
Case = Callable[[Rng], Survey]


def draw_phasors(rng: Rng, *shape: int) -> Complexes:
    """Draw unit phasors with uniformly distributed angles."""
    return np.exp(2j * np.pi * rng.random(shape))


def draw_correlated_gains(rng: Rng, correlation: float, *shape: int) -> Complexes:
    """Draw Rayleigh gains in which every pair of entries of the last axis has `correlation`."""
    return correlation**0.5 * draw_rayleigh(rng, *shape[:-1], 1) + (1 - correlation) ** 0.5 * draw_rayleigh(rng, *shape)


def create_single_pass_survey(rng: Rng, gains: Complexes, snr_db: float = np.inf) -> Survey:
    """Return a single-pass survey of `gains`, (placements, states), with noise and a random angle per placement."""
    return Survey.of_array(
        gains * draw_phasors(rng, len(gains), 1) + draw_rayleigh(rng, *gains.shape) * 10 ** (-snr_db / 20)
    )


def create_bench_survey(rng: Rng, gains: Complexes, snr_db: float = 30, drift_rad: float = 0) -> Survey:
    """Return a two-pass survey of `gains`, (placements, devices, states), with control measurements.

    Each measurement has noise at `snr_db` and an angle error with the standard deviation `drift_rad`.
    """

    def measure_gains(true_gains: Complexes) -> Complexes:
        drift = np.exp(1j * drift_rad * rng.standard_normal(true_gains.shape))
        return true_gains * drift + draw_rayleigh(rng, *true_gains.shape) * 10 ** (-snr_db / 20)

    state_count = gains.shape[-1]
    passes, control = np.repeat(gains[:, None, :, None], 2, axis=3), np.repeat(gains[:, None, :, :1], 4, axis=3)
    return Survey(measure_gains(passes), np.arange(state_count), measure_gains(control), (state_count - 1).bit_length())


def correlate_placements(gains: Complexes, lag_correlation: float) -> Complexes:
    """Filter `gains` in place, so that consecutive placements have the correlation `lag_correlation`."""
    for index in range(1, len(gains)):
        gains[index] = lag_correlation * gains[index - 1] + (1 - lag_correlation**2) ** 0.5 * gains[index]
    return gains


def draw_tone_gains(rng: Rng, state_count: int) -> Complexes:
    """Draw one placement's gains on 96 tones at 1 MS/s, with 50 ns of delay spread: (tones, states)."""
    offsets_hz = np.r_[-49:-1, 2:50] * 1e6 / 128
    return (
        np.exp(-2j * np.pi * offsets_hz[:, None] * rng.exponential(50e-9, 16)) @ draw_rayleigh(rng, 16, state_count) / 4
    )


def draw_identical_states(rng: Rng, *shape: int) -> Complexes:
    """Draw Rayleigh gains that are identical along the last axis, as if the mirrors had no effect."""
    return draw_correlated_gains(rng, 1, *shape)


AMPLITUDE_PROFILES: dict[str, Callable[[Rng, int], Floats]] = {
    "at random": lambda rng, placement_count: 10 ** (-rng.uniform(0, 30, placement_count) / 20),
    "falling": lambda rng, placement_count: 10 ** (-np.linspace(0, 30, placement_count) / 20),
    "one lobe": lambda rng, placement_count: (
        10**-1.5 + np.exp(-(((np.arange(placement_count) - placement_count / 2) * 30 / placement_count) ** 2))
    ),
}
"""Amplitudes over the placements, from about 1 down to -30 dB."""


def apply_amplitude_profiles(cases: dict[str, tuple[Callable[[Rng], Complexes], float]]) -> dict[str, Case]:
    """Combine each case with each of `AMPLITUDE_PROFILES`.

    A case is a function that draws gains, (placements, states), and the SNR in dB at the strongest placement.
    """

    def create_survey(draw: Callable[[Rng], Complexes], snr_db: float, profile_name: str, rng: Rng) -> Survey:
        gains = draw(rng)
        return create_single_pass_survey(
            rng, gains * AMPLITUDE_PROFILES[profile_name](rng, len(gains))[:, None], snr_db
        )

    return {
        f"{name}, {profile_name}": partial(create_survey, *case_arguments, profile_name)
        for name, case_arguments in cases.items()
        for profile_name in AMPLITUDE_PROFILES
    }


MARGINAL_CASES: dict[str, Case] = {
    "2 states, 32 placements": lambda rng: create_single_pass_survey(rng, draw_correlated_gains(rng, 0.5, 32, 2)),
    "2 states, 256 placements": lambda rng: create_single_pass_survey(rng, draw_correlated_gains(rng, 0.5, 256, 2)),
    "4 states, 32 placements": lambda rng: create_single_pass_survey(rng, draw_correlated_gains(rng, 0.5, 32, 4)),
    "8 placements of 4 devices": lambda rng: create_bench_survey(rng, draw_correlated_gains(rng, 0.5, 8, 4, 2)),
    "8 placements of 20 devices": lambda rng: create_bench_survey(rng, draw_correlated_gains(rng, 0.5, 8, 20, 2)),
    "20 dB SNR, 256 placements": lambda rng: create_bench_survey(rng, draw_correlated_gains(rng, 0.5, 256, 1, 2), 20),
    "6 dB of shadowing": lambda rng: create_single_pass_survey(
        rng, draw_correlated_gains(rng, 0.5, 100, 2) * 10 ** rng.normal(0, 0.3, (100, 1))
    ),
    "neighbours correlate at 0.5": lambda rng: create_single_pass_survey(
        rng, correlate_placements(draw_correlated_gains(rng, 0.5, 100, 2), 0.5)
    ),
    "neighbours correlate at 0.8": lambda rng: create_single_pass_survey(
        rng, correlate_placements(draw_correlated_gains(rng, 0.5, 100, 2), 0.8)
    ),
    "4 devices side by side": lambda rng: create_bench_survey(
        rng, 0.9**0.5 * draw_correlated_gains(rng, 0.5, 16, 1, 2) + 0.1**0.5 * draw_correlated_gains(rng, 0.5, 16, 4, 2)
    ),
}

INDEPENDENT_CASES: dict[str, Case] = {
    "4 states, 32 placements": lambda rng: create_single_pass_survey(rng, draw_rayleigh(rng, 32, 4)),
    "4 states, 8 placements of 4 devices": lambda rng: create_bench_survey(rng, draw_rayleigh(rng, 8, 4, 4)),
    "16 states, 8 placements": lambda rng: create_single_pass_survey(rng, draw_rayleigh(rng, 8, 16)),
}

FALSE_INDEPENDENCE_CASES: dict[str, Case] = {
    "inert mirrors, drift": lambda rng: create_bench_survey(rng, draw_identical_states(rng, 64, 1, 4), drift_rad=2),
    "inert mirrors, drift, no repeats": lambda rng: create_single_pass_survey(
        rng, draw_identical_states(rng, 64, 4) * draw_phasors(rng, 64, 4), 20
    ),
    "inert mirrors, 0 dB": lambda rng: create_bench_survey(rng, draw_identical_states(rng, 64, 1, 4), 0),
    "inert mirrors, 0 dB, no repeats": lambda rng: create_single_pass_survey(rng, draw_identical_states(rng, 64, 4), 0),
    "a common component, steady": lambda rng: create_single_pass_survey(rng, 3 + draw_rayleigh(rng, 64, 4)),
    "a common component, fading": lambda rng: create_single_pass_survey(rng, draw_correlated_gains(rng, 0.9, 64, 4)),
    "4 placements": lambda rng: create_single_pass_survey(rng, draw_rayleigh(rng, 4, 2)),
    "4 placements of 20 devices": lambda rng: create_bench_survey(rng, draw_rayleigh(rng, 4, 20, 2)),
    "4 placements 25 times, shuffled": lambda rng: create_single_pass_survey(
        rng, rng.permutation(draw_rayleigh(rng, 4, 2).repeat(25, 0)), 40
    ),
    "one placement 100 times": lambda rng: create_bench_survey(rng, draw_rayleigh(rng, 1, 4, 2).repeat(100, 0)),
    "one placement 100 times, no repeats": lambda rng: create_single_pass_survey(
        rng, draw_rayleigh(rng, 1, 4).repeat(100, 0), 20
    ),
    "one placement's 96 tones": lambda rng: create_single_pass_survey(rng, draw_tone_gains(rng, 4), 20),
}

IDENTICAL_SPREAD_CASES = apply_amplitude_profiles(
    {
        "11 steady states, 60 placements": (lambda rng: np.ones((60, 11), complex), 45),
        "4 fading states, 32 placements": (lambda rng: draw_identical_states(rng, 32, 4), 45),
        "2 fading states, 16 placements": (lambda rng: draw_identical_states(rng, 16, 2), 45),
        "2 of 6 states, 60 placements": (lambda rng: draw_rayleigh(rng, 60, 5)[:, [0, 1, 2, 3, 4, 0]], 45),
    }
)

MARGINAL_SPREAD_CASES = apply_amplitude_profiles(
    {
        "2 states, 32 placements": (lambda rng: draw_correlated_gains(rng, 0.5, 32, 2), np.inf),
        "2 states, 256 placements": (lambda rng: draw_correlated_gains(rng, 0.5, 256, 2), np.inf),
        "neighbours correlate at 0.8": (
            lambda rng: correlate_placements(draw_correlated_gains(rng, 0.5, 100, 2), 0.8),
            np.inf,
        ),
    }
)

INDEPENDENT_SPREAD_CASES = apply_amplitude_profiles(
    {
        "16 states, 8 placements": (lambda rng: draw_rayleigh(rng, 8, 16), np.inf),
        "neighbours correlate at 0.97": (lambda rng: correlate_placements(draw_rayleigh(rng, 60, 4), 0.97), np.inf),
        "4 placements 25 times, shuffled": (lambda rng: rng.permutation(draw_rayleigh(rng, 4, 2).repeat(25, 0)), 70),
    }
)

GROUPS = {
    "At the margin": MARGINAL_CASES,
    "Independent": INDEPENDENT_CASES,
    "Traps": FALSE_INDEPENDENCE_CASES,
    "Identical, with a spread of 30 dB": IDENTICAL_SPREAD_CASES,
    "At the margin, with a spread of 30 dB": MARGINAL_SPREAD_CASES,
    "Independent, with a spread of 30 dB": INDEPENDENT_SPREAD_CASES,
}


def compute_verdict_fractions(case: Case, trial_count: int) -> dict[str, float]:
    """Return the fraction of `trial_count` surveys that get each verdict, skipping the rest of the analysis."""
    rng, verdict_counts = create_rng(0, "calibration"), Counter[str]()
    for _ in range(trial_count):
        survey = case(rng)
        samples = Samples.from_survey(survey)
        verdict_counts[
            assess_independence(
                samples, compute_effective_count(samples), 0.5, assess_validity(survey, samples).invalid_reason
            ).verdict
        ] += 1
    return {verdict: verdict_counts[verdict] / trial_count for verdict in ("independent", "correlated", "inconclusive")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4000)
    trial_count = parser.parse_args().trials
    print(
        f"Simulated, {trial_count} trials each. A share of 5% has a standard error of "
        f"{(0.0475 / trial_count) ** 0.5:.2%}."
    )
    for title, cases in GROUPS.items():
        print(f"\n{title:45}  independent   correlated inconclusive")
        for name, case in cases.items():
            print(
                f"{name:45}",
                *(f"{fraction:12.2%}" for fraction in compute_verdict_fractions(case, trial_count).values()),
                flush=True,
            )


if __name__ == "__main__":
    main()
