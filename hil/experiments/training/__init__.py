"""The training loop, its checkpointing, and divergence detection."""
