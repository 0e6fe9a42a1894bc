"""The benchmark jobs in Apple's pfl, which is not a dependency. Install it in a separate directory, without torch:

pip install --no-deps --ignore-requires-python --target /tmp/pfl pfl==0.6.0
pip install --no-deps --target /tmp/pfl dp-accounting prv-accountant absl-py attrs dm-tree multiprocess dill
export PYTHONPATH=/tmp/pfl
"""

import asyncio
import copy
import itertools
import os

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.algorithm.fedprox import FedProx, FedProxParams
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.postprocessor.base import Postprocessor
from plain_loop import NOISE_RMS
from torch import nn


class _NoisePostprocessor(Postprocessor):
    def postprocess_server(self, *, stats, central_context, aggregate_metrics):
        return stats.apply_elementwise(lambda values: values.add_(torch.randn_like(values), alpha=NOISE_RMS)), Metrics()


class _RoundCallback(TrainingProcessCallback):
    def __init__(self, callback):
        self.callback = callback

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        self.callback(central_iteration + 1, model.pytorch_model)
        return False, Metrics()


def _create_algorithm(job, round_count):
    cohort_size = job.training.devices_per_round or len(job.shards)
    common_arguments, settings = (round_count, 10**9, cohort_size, None), job.training.algorithm
    if settings["kind"] == "fedprox":
        return FedProx(), FedProxParams(*common_arguments, mu=settings["mu"])
    if settings["kind"] == "scaffold":
        return SCAFFOLD(), SCAFFOLDParams(*common_arguments, len(job.shards), False, InMemoryUserStateStorage())
    return FederatedAveraging(), NNAlgorithmParams(*common_arguments)


def train_with_pfl(job, round_count, after_round, noisy=True):
    """Train `job` in pfl, which gets only the samples that a round uses and computes no metrics.

    `after_round` is called with the round number and the model. `noisy` adds noise of `NOISE_RMS` to each mean.
    """
    model, training = copy.deepcopy(job.model), job.training
    os.environ["PFL_PYTORCH_DEVICE"] = training.device
    asyncio.set_event_loop(asyncio.new_event_loop())  # pfl requires one; Python 3.14 no longer creates it.
    model.loss = lambda inputs, labels: nn.functional.cross_entropy(model.train()(inputs), labels)
    model.metrics = lambda *_, **__: {}

    def create_dataset(device):
        sample_indices = torch.cat(list(job.draw_batches(device)))
        return Dataset((job.inputs[sample_indices], job.labels[sample_indices]), user_id=str(device))

    device_indices = itertools.chain.from_iterable(iter(job.select_devices, None))
    algorithm, parameters = _create_algorithm(job, round_count)
    algorithm.run(
        parameters,
        SimulatedBackend(
            FederatedDataset(create_dataset, device_indices.__next__),
            None,
            postprocessors=[_NoisePostprocessor()] * noisy,
        ),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=training.learning_rate,
            local_batch_size=training.batch_size or len(job.shards[0]),
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[_RoundCallback(after_round)],
        send_metrics_to_platform=False,
    )
