"""Federated learning: data, models, algorithms and local training."""
