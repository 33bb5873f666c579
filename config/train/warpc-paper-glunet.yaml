# GLU-Net as in the warp consistency paper, first stage. It needs a GPU.
network:
  size: paper
batch_size: 6
image_px: 1024
mix: {overlapping: 0.7, single: 0.0, rendered: 0.3}
triplets: {side_px: 520, smallest: 0.69, largest: 0.69, aligned: 0.0}
train: {optimiser: adamw, steps: 400000, learning_rate: 0.0001, weight_decay: 0.0004, clip_norm: 1000000}
