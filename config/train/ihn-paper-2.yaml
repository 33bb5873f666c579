# The paper's size, data and schedule, with two scales.
network:
  scales: 2
  mask: false
pairs:
  clean: 1.0
  changed: 0.0
  moving: 0.0
  unrelated: 0.0
  near: 0.0
  rendered: 0.0
feature_weight: 0.0
train:
  steps: 120000
  learning_rate: 0.00025
