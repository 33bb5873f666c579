# RootSIFT with the ratio test, the usual baseline.
/**:
  ros__parameters:
    detector:
      method: sift
    pruner:
      method: ratio
