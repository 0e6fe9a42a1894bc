"""The analysis as sections of text and tables, which the terminal and the page share."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from hil.channel.independence import Analysis
from hil.channel.independence.duplicates import DUPLICATE_CORRELATION
from hil.channel.independence.samples import MIN_PLACEMENTS
from hil.channel.independence.verdict import Verdict
from hil.channel.survey import describe_states

TERMINAL_WIDTH = 100
PASTE_INSTRUCTION = "Add the line below to your airsum run command."


@dataclass(frozen=True)
class AnalysisSection:
    title: str
    text: str
    table: Sequence[Sequence[str]] = ()
    """The first row is the header."""
    command: str = ""
    """Command-line options for the reader to copy."""
    warnings: Sequence[str] = ()


def build_analysis_sections(analysis: Analysis) -> dict[str, AnalysisSection]:
    """Return the sections by topic, in reading order: the verdict with any hardware fault, the advice, the evidence."""
    sections = {"verdict": _describe_verdict(analysis), "recommendation": _describe_recommendation(analysis)}
    sections["correlations"] = _describe_correlations(analysis)
    if analysis.mirror_effects:
        sections["mirrors"] = _describe_mirrors(analysis)
    if analysis.duplicate_states:
        sections["duplicates"] = _describe_duplicates(analysis)
    sections["survey"] = _describe_survey(analysis)
    if analysis.skipped_checks:
        sections["gaps"] = AnalysisSection("Not checked", " ".join(analysis.skipped_checks))
    if analysis.least_correlated:
        sections["least correlated"] = _describe_least_correlated(analysis)
    if analysis.best_for_summation:
        sections["summation"] = _describe_summation(analysis)
    return sections | {"structure": _describe_structure(analysis)}


def _describe_verdict(analysis: Analysis) -> AnalysisSection:
    overall_verdict, mirror_count = analysis.overall_verdict, analysis.survey.mirror_count
    sentences = [overall_verdict.reason]
    if overall_verdict.verdict == "correlated" and len(overall_verdict.states) > 2:
        sentences.append(f"This verdict is on all {len(overall_verdict.states):,} states together.")
        if mirror_count and len(overall_verdict.states) > mirror_count + 1:
            sentences.append(f"It is expected: M switches mix only M + 1 antenna patterns, here {mirror_count + 1}.")
        if independent_sets := [subset for subset in analysis.least_correlated if subset.verdict == "independent"]:
            sentences.append(f"Among them, {', '.join(map(str, independent_sets[-1].states))} are independent.")
    return AnalysisSection(
        f"Verdict: {overall_verdict.verdict}", " ".join(sentences), warnings=_describe_mirror_faults(analysis)
    )


def _describe_correlations(analysis: Analysis) -> AnalysisSection:
    overall_verdict = analysis.overall_verdict
    row = [
        describe_states(overall_verdict.states),
        f"{overall_verdict.max_correlation:.2f}",
        "{} and {}".format(*overall_verdict.worst_pair),
        f"{overall_verdict.lower_bound:.2f} to {overall_verdict.upper_bound:.2f}",
        f"{analysis.margin:g}",
    ]
    return AnalysisSection(
        "Correlations", "", [["States", "Largest correlation", "Between", "95% bounds", "Margin"], row]
    )


def _describe_duplicates(analysis: Analysis) -> AnalysisSection:
    groups = "; ".join("=".join(map(str, group)) for group in analysis.duplicate_states)
    return AnalysisSection(
        "Duplicate states",
        f"The states in each group correlate at {DUPLICATE_CORRELATION} or more, so one of them is enough: {groups}.",
    )


def _describe_recommendation(analysis: Analysis) -> AnalysisSection:
    subset = analysis.recommended
    if subset is None:
        return AnalysisSection(
            "Recommendation",
            "Do not choose states from this survey, because it is invalid. Repeat it as the verdict says."
            if analysis.validity.invalid_reason
            else "Measure more placements, because one placement cannot show which states are good.",
        )
    states = ", ".join(map(str, subset.states))
    assignments = f"--set 'scheme.states=[{states}]'"
    if subset.verdict is None:
        sentences = [f"Train on state {states} alone. The other states add little or no diversity."]
    else:
        assignments += " --set scheme.phases=best"
        sentences = [
            f"Offer states {states} to the scheme as candidates, because they complement each other best: on the "
            f"held-out placements, they change the MSE by {-subset.gain_db:+.1f} dB against one state at equal energy, "
            f"with a standard error of {subset.gain_error_db:.1f} dB. Their own verdict is {subset.verdict.verdict}; "
            "states need not be independent to help.",
            "Each phase costs air time, so the scheme sends in only as many of them as are worth it.",
        ]
    warnings = []
    if (placement_count := analysis.survey.placement_count) < MIN_PLACEMENTS:
        warnings.append(
            f"This advice is provisional: {placement_count} placements are too few to rank states. Take at least "
            f"{MIN_PLACEMENTS - placement_count} more. Until then, prefer to let the scheme search all states, "
            "as it does by default."
        )
    return AnalysisSection(
        "Recommendation", " ".join([*sentences, PASTE_INSTRUCTION]), command=assignments, warnings=warnings
    )


def _describe_survey(analysis: Analysis) -> AnalysisSection:
    survey, effective_counts, validity = analysis.survey, analysis.effective_count, analysis.validity
    placements, carriers, devices = survey.gains.shape[:3]
    origins = {None: "From another instrument", "bench": "Measured on physical radios"}
    sentences = [
        f"{origins.get(survey.level, f'Simulated on the {survey.level} bench')}.",
        "A sample is one device at one placement and carrier; samples that are alike count for less.",
        *survey.notes,
    ]
    if validity.control is not None:
        sentences.append(f"The same-state control correlates at {validity.control:.4f}.")
    if validity.repeatability is not None:
        sentences.append(f"The repeats correlate at {validity.repeatability:.4f}.")
    return AnalysisSection(
        "The survey",
        " ".join(sentences),
        [
            ["", "Placements", "Carriers", "Devices", "Samples"],
            [
                "Measured",
                *(
                    str(measured_count)
                    for measured_count in (placements, carriers, devices, placements * carriers * devices)
                ),
            ],
            [
                "Worth",
                *(
                    f"{effective_count:.1f}"
                    for effective_count in (
                        effective_counts.placements,
                        effective_counts.carriers,
                        effective_counts.devices,
                        effective_counts.samples,
                    )
                ),
            ],
        ],
    )


def _format_states(states: Sequence[int]) -> str:
    return ",".join(map(str, states))


def _format_verdict(verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    return verdict.verdict + (f": {verdict.more_placements} more placements" if verdict.more_placements else "")


def _describe_least_correlated(analysis: Analysis) -> AnalysisSection:
    rows = [
        [
            str(len(subset.states)),
            _format_states(subset.states),
            f"{subset.max_correlation:.2f}",
            f"{subset.upper_bound:.2f}",
            _format_verdict(subset),
        ]
        for subset in analysis.least_correlated
    ]
    return AnalysisSection(
        "Least correlated states",
        "Chosen on the first half of the placements and judged on the second.",
        [["N", "States", "Correlation", "Upper bound", "Verdict"], *rows],
    )


def _describe_summation(analysis: Analysis) -> AnalysisSection:
    rows = [
        [
            str(len(subset.states)),
            _format_states(subset.states),
            f"{subset.mse:.3f}",
            f"{subset.gain_db:.1f} +- {subset.gain_error_db:.1f} dB" if subset.verdict else "0.0 dB",
            f"{subset.model_mse:.3f}",
            f"{subset.model_gain_db:.1f} dB",
            subset.verdict.verdict if subset.verdict else "",
        ]
        for subset in analysis.best_for_summation
    ]
    return AnalysisSection(
        "Best states for summation",
        f"The optimizer's mean MSE for {analysis.best_for_summation[0].device_count} devices at 13 dB, drawn from the "
        "held-out placements, and its gain over one state at equal energy, with a standard error. "
        "The model is the paper's: independent Rayleigh states.",
        [["N", "States", "MSE", "Gain", "Model's MSE", "Model's gain", "Independence"], *rows],
    )


def _describe_structure(analysis: Analysis) -> AnalysisSection:
    rank, fading, survey = analysis.rank, analysis.fading, analysis.survey
    noise_text = "above the noise" if survey.repeat_count > 1 else "with noise included"
    reference_text = (
        f", where {len(analysis.overall_verdict.states)} independent states "
        f"would show {rank.if_independent:.1f} on as many "
        "samples"
    ) * (analysis.effective_count.samples >= 2)
    sentences = [
        f"The effective rank is {rank.effective:.1f}{reference_text}. The rank {noise_text} is {rank.above_noise}."
    ]
    if fading:
        sentences.append(
            {
                "rayleigh": "The fading fits Rayleigh.",
                "rician": f"The fading fits Rician, with a factor of {fading.rician_factor:.3g}.",
                "deeper than rayleigh": "The fading is deeper than Rayleigh, as when distance or shadowing changes.",
            }[fading.model]
        )
    if analysis.correlation_by_distance and survey.level is None:
        sentences.append("State numbers are read as mirror masks.")
    rows = [
        [
            str(statistics.distance),
            str(statistics.pair_count),
            f"{statistics.mean:.2f}",
            f"{statistics.minimum:.2f}",
            f"{statistics.maximum:.2f}",
        ]
        for statistics in analysis.correlation_by_distance
    ]
    header = ["Hamming distance", "Pairs", "Mean correlation", "Lowest", "Highest"]
    title = "Rank, fading and Hamming distance" if rows else "Rank and fading"
    return AnalysisSection(title, " ".join(sentences), rows and [header, *rows])


def _describe_mirror_faults(analysis: Analysis) -> list[str]:
    dead_mirrors, shorted_pairs = analysis.dead_mirrors or [], analysis.shorted_mirrors or []
    if dead_mirrors and len(dead_mirrors) == len(analysis.mirror_effects):
        return ["No mirror changes anything; check the board's power, the wiring, and the band the mirrors work in."]
    return [
        *(
            f"Mirror {mirror} is dead: toggling it changes no more than noise does. Check its wiring."
            for mirror in dead_mirrors
        ),
        *(
            f"Mirrors {first} and {second} have the same effect, which suggests a short."
            for first, second in shorted_pairs
        ),
    ]


def _describe_mirrors(analysis: Analysis) -> AnalysisSection:
    dead_mirrors, shorted_pairs = analysis.dead_mirrors, analysis.shorted_mirrors or []
    faults = _describe_mirror_faults(analysis)

    def format_db(value: float | None) -> str:
        return "" if value is None else f"{value:.1f} dB"

    rows = [
        [
            str(effect.mirror),
            str(effect.toggle_count),
            format_db(effect.change_db),
            format_db(effect.noise_db),
            {True: "dead", False: "works", None: "unknown"}[effect.dead]
            + (", shorted" if any(effect.mirror in pair for pair in shorted_pairs) else ""),
        ]
        for effect in analysis.mirror_effects
    ]
    no_fault_text = "None could be checked." if dead_mirrors is None else "None was found dead or shorted."
    return AnalysisSection(
        "Mirrors", " ".join(faults) or no_fault_text, [["Mirror", "Backgrounds", "Change", "Noise", "Finding"], *rows]
    )


def format_section(section: AnalysisSection) -> str:
    """Format `section` as plain text for the terminal."""
    lines = [section.title]
    for text in (section.text, *(f"Warning: {warning}" for warning in section.warnings)):
        printable_text = "".join(character if character.isprintable() else "?" for character in text)
        lines += textwrap.wrap(printable_text, TERMINAL_WIDTH, initial_indent="  ", subsequent_indent="  ")
    widths = [max(map(len, column)) for column in zip(*section.table, strict=True)]
    lines += ["    " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in section.table]
    if section.command:
        lines.append(f"    {section.command}")
    return "\n".join(lines)
