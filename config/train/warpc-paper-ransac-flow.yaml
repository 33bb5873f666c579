# RANSAC-Flow's fine stage as in the paper, on pre-aligned pairs. It needs a GPU. Its later stages
# take --start-from the one before, with --set objective.mask=visibility and then =matchability.
network:
  architecture: ransac-flow
  size: paper
batch_size: 16
frozen_encoder: false
frozen_norms: false
image_px: 640
mix: {overlapping: 0.7, single: 0.0, rendered: 0.3}
triplets:
  side_px: 224
  smallest: 0.4
  largest: 0.6
  aligned: 1.0
  stray: 0.05
  warp: {reach: 0.1, affine_reach: 0.05, zoom: 0.08, turn_deg: 4, shift: 0.05, elastic: true}
train: {optimiser: adamw, steps: 200000, learning_rate: 0.0002, weight_decay: 0.0004, clip_norm: 1000000}
