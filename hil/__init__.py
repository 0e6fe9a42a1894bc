"""Federated learning over the air: the code that is independent of the bench backend."""
