"""CPU time and memory of the commands and the main functions, on small and large inputs.

usage: python benchmarks/features.py [PATTERN] [--profile]
       python benchmarks/features.py [PATTERN] --against CHECKOUT [--repeats N]

Each job whose title matches the regular expression PATTERN runs once, in a new process that has imported its libraries.
Its time includes that of any worker processes. `device`, `mirror`, `silence` and `watch` wait for hardware or run until
they are stopped, so they are not timed here.

With `--against`, whole commands are timed instead, start-up included, in this tree and in CHECKOUT alternately.
"""

import argparse
import contextlib
import cProfile
import io
import multiprocessing
import os
import pstats
import re
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PRELOADED_MODULES = [
    *("airsum", "torch", "pandas", "xarray", "h5netcdf", "scipy.signal", "scipy.stats"),
    *("hil.experiments.training.runner", "hil.reports.sweep", "matplotlib.backends.backend_pdf"),
]
PROFILE_LINE_COUNT = 30
COMMAND_ARGV = ["-c", "from hil.cli.main import main; main()"]
ONE_ROUND = "run --out out --set rounds=1"
SUMS = f"sweep {shlex.quote(str(ROOT / 'configs/sweeps/mse-phases.yaml'))} --out out"


def get_cpu_time_s():
    """Return the CPU time of this process and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def get_peak_memory_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def prepare_jobs():
    """Write the inputs, and return each job's prerequisites by its title."""
    from feature_jobs import JOBS, PREREQUISITES, write_inputs

    write_inputs()
    return {title: PREREQUISITES.get(title, []) for title in JOBS}


def time_job(title, is_profiled=False):
    """Run a job, and return its CPU seconds, its wall-clock seconds, and the GB that it adds to this process."""
    from feature_jobs import JOBS

    from hil.cli.main import build_app

    job, app, profile = JOBS[title], build_app(), cProfile.Profile()
    start_memory_gb = get_peak_memory_gb()
    start_cpu_s, start_s = get_cpu_time_s(), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), profile if is_profiled else contextlib.nullcontext():
        if callable(job):
            job()
        elif status := app(shlex.split(job), standalone_mode=False):
            raise RuntimeError(f"airsum {job} exited with {status}")
    durations_s = get_cpu_time_s() - start_cpu_s, time.perf_counter() - start_s
    if is_profiled:
        pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(PROFILE_LINE_COUNT)
    return *durations_s, get_peak_memory_gb() - start_memory_gb


def print_job_table(pattern, is_profiled):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)

    def call_in_new_process(function, *arguments):
        with ProcessPoolExecutor(1, context) as executor:
            return executor.submit(function, *arguments).result()

    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        prerequisites = call_in_new_process(prepare_jobs)
        selected_titles = [title for title in prerequisites if re.search(pattern, title)]
        required_titles = {required for title in selected_titles for required in prerequisites[title]}
        print("| Job | CPU time | Wall-clock time | Added memory |\n|---|---|---|---|")
        for title in prerequisites:
            if title in selected_titles:
                cpu_s, wall_clock_s, memory_gb = call_in_new_process(time_job, title, is_profiled)
                print(f"| {title} | {cpu_s:.2f} s | {wall_clock_s:.2f} s | {memory_gb:.2f} GB |", flush=True)
            elif title in required_titles:
                call_in_new_process(time_job, title)


def time_python(checkout, argv):
    """Return the CPU seconds of Python with `argv`, which imports airsum from `checkout`."""
    start_s = get_cpu_time_s()
    with tempfile.TemporaryDirectory() as working_directory:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        subprocess.run(
            [sys.executable, *argv], cwd=working_directory, env=environment, stdout=subprocess.DEVNULL, check=True
        )
    return get_cpu_time_s() - start_s


def format_median(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_target_table(pattern, checkout, repeat_count):
    def time_command(tree, arguments):
        return time_python(tree, [*COMMAND_ARGV, *shlex.split(arguments)])

    def time_one_round():
        torch_s = time_python(ROOT, ["-c", "import torch"])
        return [time_command(tree, ONE_ROUND) - torch_s for tree in (ROOT, checkout)]

    rows = {
        "run, 1 round, beyond `import torch`": (time_one_round, "at most 2 s"),
        "sweep, 1,800 sums": (lambda: [time_command(tree, SUMS) for tree in (ROOT, checkout)], "3 times 0.2.0"),
    }
    print(f"| Job | This tree, s | {checkout.name}, s | Times as fast | Target |\n|---|---|---|---|---|")
    for title, (measure, target) in rows.items():
        if re.search(pattern, title):
            pairs_s = [measure() for _ in range(repeat_count)]
            columns = *zip(*pairs_s, strict=True), [reference_s / current_s for current_s, reference_s in pairs_s]
            print("|", " | ".join([title, *map(format_median, columns), target]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--profile", action="store_true", help="also print each job's slowest functions")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="the source tree of another version")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Idle threads would add their busy-waiting.
    if arguments.against:
        print_target_table(arguments.pattern, arguments.against.resolve(), arguments.repeats)
    else:
        print_job_table(arguments.pattern, arguments.profile)


if __name__ == "__main__":
    main()
