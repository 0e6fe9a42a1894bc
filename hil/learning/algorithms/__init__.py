"""The built-in learning algorithms, and `Algorithm`, the base class for custom ones."""

from hil.learning.algorithms.base import Algorithm, Device, Server
from hil.learning.algorithms.fedavg import FedProx, FedSgd
from hil.learning.algorithms.scaffold import Scaffold
from hil.learning.algorithms.server_optimizers import FedAdam, FedAvgM

__all__ = ["ALGORITHMS", "Algorithm", "Device", "FedAdam", "FedAvgM", "FedProx", "FedSgd", "Scaffold", "Server"]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "fedsgd": FedSgd,
    "fedprox": FedProx,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "scaffold": Scaffold,
}
