# An experiment for `python -m examples.language_model`.
precision: bf16/f32  # compute/storage

model:
  width: 64
  heads: 2
  depth: 2
  length: 32

batch: 16
steps: 600
learning_rate: 0.006
