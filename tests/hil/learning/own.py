"""A user's models and data set. Stored runs refer to `own:blobs` and `own:normalized`, so those names are fixed."""

import torch
from torch import nn


def blobs():
    labels = torch.arange(300) % 3
    inputs = torch.randn(300, 6) + 3 * torch.eye(3, 6)[labels] + 5
    return torch.utils.data.TensorDataset(inputs[:240], labels[:240]), (inputs[240:].double().numpy(), labels[240:])


def normalized(input_shape, classes):
    layers = [nn.Linear(input_shape[0], 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, classes)]
    return nn.Sequential(nn.BatchNorm1d(input_shape[0]), *layers)


def create_lazy_model(input_shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))


def create_mismatched_model():
    return nn.Linear(5, 3)


def create_with_one_argument(num_classes):
    return nn.Linear(6, num_classes)


MODEL_INSTANCE = nn.Linear(6, 3)  # Draws random numbers on import.
