# The NOMA paper's training task, for benches/noma.yaml. Batch size and learning rate are ours.
seed: 0
rounds: 30
evaluate_every: 10
data: {name: mnist-5k}  # Needs no download. All of MNIST: {name: mnist, root: ../data, download: true}
model: cnn
training: {local_steps: 5, batch_size: 32, learning_rate: 0.05}
scheme:
  kind: noma
  allocation: dynamic   # fastest | least_energy | dynamic | fixed | full_search | iterative
  exponent: 0.6
  coding: auto          # auto | curves | ldpc | shannon | none
