# Differential privacy of each device's whole contribution. It needs many devices: set bench.devices to 200.
seed: 0
rounds: 50
evaluate_every: 10
data: {name: mnist-5k}
model: mlp
training: {local_steps: 5, batch_size: 10, learning_rate: 0.1}
scheme: {kind: mirror}
privacy: {epsilon: 8, delta: 1e-5, clip_norm: 0.3}
