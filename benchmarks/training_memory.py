"""The peak memory of runs whose updates would not fit in it together. The target is 4 GB for each.

usage: python benchmarks/training_memory.py DATA_DIRECTORY [WORD...]

Each job runs in a separate process. The largest needs 9 GB in the temporary directory.
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import airsum

RESNET = {"model": "resnet18", "rounds": 1, "training": {"local_steps": 1}}
JOBS = {
    "ResNet-18, 200 devices": (200, RESNET),
    "ResNet-18, `majority_vote`, 20 devices": (20, RESNET | {"scheme": "majority_vote"}),
    "The MLP, `majority_vote`, 10,000 devices": (10_000, {"scheme": "majority_vote", "rounds": 2}),
    "The MLP, `orthogonal`, 1,000 devices": (1000, {"scheme": "orthogonal", "rounds": 1}),
}


def create_cifar_like_data():
    """Return random data with the shape and size of CIFAR-10's training set."""
    import torch

    images, labels = torch.randn(50_000, 3, 32, 32), torch.arange(50_000) % 10
    return (images, labels), (images[:500], labels[:500])


def measure_peak_memory(title, data_directory):
    device_count, overrides = JOBS[title]
    data = {"name": create_cifar_like_data} if "model" in overrides else {"name": "mnist", "root": data_directory}
    airsum.run(bench={"backend": "symbol", "devices": device_count}, data=data, **overrides)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"| {title} | {overrides['rounds']} | {peak_gb:.2f} GB | {time.process_time():.0f} s |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the directory that contains MNIST/raw")
    parser.add_argument("words", nargs="*", default=[""], help="only the jobs with one of these in their title")
    arguments = parser.parse_args()
    print("| Job | Rounds | Peak memory | CPU time |\n|---|---|---|---|", flush=True)
    for title in JOBS:
        if any(pattern in title for pattern in arguments.words):
            process = multiprocessing.get_context("spawn").Process(
                target=measure_peak_memory, args=(title, arguments.data.resolve())
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
