"""Sweep directories with synthetic runs, whose statistics are known exactly."""

from hil.experiments.sweep.plan import load_plan
from hil.results.sweep.export import export_journal
from hil.results.sweep.journal import JournalEntry, open_journal
from hil.results.sweep.layout import write_manifest


def create_synthetic_sweep(sweep_directory, settings, create_rounds):
    """Write the sweep that `settings` defines to `sweep_directory`, and return that directory.

    `create_rounds(labels, seed)` returns a run's values by metric name, or an error message.
    A run diverged if its values include `diverged`. With `power_in_watts: [True]`, its energy is in joules.
    """
    plan = load_plan(settings)
    manifest = plan.manifest
    sweep_directory.mkdir(exist_ok=True)
    write_manifest(sweep_directory, manifest)
    with open_journal(sweep_directory, manifest, writable=True) as journal:
        for point_index, seed_index in plan.iterate_runs():
            labels, seed, bench = (
                manifest.points[point_index].labels,
                manifest.seeds[seed_index],
                plan.setups[point_index].bench,
            )
            rounds = create_rounds(labels, seed)
            if isinstance(rounds, str):
                entry = JournalEntry(labels, seed, rounds)
            else:
                rounds = {"round": list(range(1, len(next(iter(rounds.values()))) + 1))} | rounds
                metadata = {"level": "symbol", "max_power": [bench.max_power] * bench.devices}
                metadata["power_in_watts"] = any(rounds.pop("power_in_watts", ()))
                diverged = "diverged" in rounds
                entry = JournalEntry(
                    labels, seed, "training diverged" if diverged else None, metadata, rounds, diverged
                )
            journal.append(point_index, seed_index, entry.to_line(), entry.status)
        export_journal(journal, manifest, sweep_directory)
    return sweep_directory
