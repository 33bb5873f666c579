# A small RANSAC-Flow: GLU-Net's local decoders, on pre-aligned pairs, with matchability.
network:
  architecture: ransac-flow
objective:
  bipath: 0.5
  warp: 0.25
  balance: false
  mask: visibility
  truth: 1.0
  confidence: 1.0
  robust_px: 1.0
triplets:
  smallest: 0.42
  aligned: 1.0
  stray: 0.1
  warp: {reach: 0.12, affine_reach: 0.06, zoom: 0.1, turn_deg: 5, shift: 0.06, elastic: true}
train:
  start_from: glunet
  steps: 5000
  optimiser: muon
  learning_rate: 0.002
  weight_decay: 0.01
  validations: 4
