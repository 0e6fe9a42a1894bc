"""Training with a computer for each device: the messages of a round, and the learning side of both ends."""
