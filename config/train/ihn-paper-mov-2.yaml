# The paper's network and data, with two scales and the mask.
network:
  scales: 2
  mask: true
pairs:
  clean: 1.0
  changed: 0.0
  moving: 0.5
  unrelated: 0.0
  near: 0.0
  overlaid: 0.0
  cropped: 0.6
  rendered: 0.0
batch_size: 32
cpu_batch_size: 8
feature_weight: 0.0
train:
  steps: 60000
  weight_decay: 0.01
  warm_up: 0.03
