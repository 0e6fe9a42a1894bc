"""Plot the README's figure: the demo's accuracy and arriving weights in a cell, for each of `SCHEMES`.

usage: python benchmarks/demo_picture.py docs/images/demo.png
"""

import sys
import tempfile

import numpy as np
from matplotlib.figure import Figure

from hil.experiments.configuration.experiment import BUNDLED_CONFIG_DIRECTORY
from hil.experiments.run import run
from hil.reports.page import use_plot_style

SCHEMES = {
    "planned for learning (default)": {"kind": "mirror"},
    "least MSE, two phases": {"kind": "mirror", "objective": "mse", "packing": "real", "pilot_repeats": 4},
    "truncated inversion": {"kind": "truncated_inversion"},
    "exact sums": {"kind": "ideal"},
}
LIMITS = {"rounds": None, "air_time_s": 7.6, "evaluate_every": 5}

with use_plot_style():
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    accuracy_axes, weight_axes = figure.subplots(1, 2)
    for label, scheme in SCHEMES.items():
        with tempfile.TemporaryDirectory() as output_directory:
            result = run(
                bench=BUNDLED_CONFIG_DIRECTORY / "benches" / "cell.yaml",
                out=output_directory,
                overrides=LIMITS | {"scheme": scheme},
            )
            evaluated_mask = ~np.isnan(result.series("accuracy"))
            accuracy_axes.plot(
                result.series("air_time_s")[evaluated_mask],
                100 * result.series("accuracy")[evaluated_mask],
                label=label,
            )
            arriving_weights = np.sort(result.rounds[-1]["arriving_weight"])
            weight_axes.plot(np.arange(1, len(arriving_weights) + 1), arriving_weights, ".-")
    accuracy_axes.set(xlabel="air time (s)", ylabel="test accuracy (%)", ylim=(60, 95))
    weight_axes.set(
        xlabel="device, from the least weight to the most", ylabel="arriving weight", xticks=[1, 5, 10, 15, 20]
    )
    figure.legend(loc="outside lower center", ncols=4)
    figure.suptitle("The demo, simulated: 20 devices in a cell of 1 km, MNIST digits, seed 0")
    figure.savefig(sys.argv[1], dpi=100)
