"""The observers of the round loop: the live page, the recorder, TensorBoard, checkpoints and callbacks."""
