# Fewer features and no search over scale: for small computers and steady, high-rate cameras.
/**:
  ros__parameters:
    detector:
      max_side_px: 800
      orb:
        count: 3000
        levels: 4
        level_scale: 1.4
    pruner:
      gms:
        threshold: 4.0
        scale: false
