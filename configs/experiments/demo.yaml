# What `airsum run` does without arguments, on benches/cell.yaml: real MNIST digits that need no download, shared evenly.
seed: 0
rounds: 150
evaluate_every: 10
data: {name: mnist-5k}
model: mlp
training: {local_steps: 3, batch_size: 10, learning_rate: 0.1}
scheme: {kind: mirror}
