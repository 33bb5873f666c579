"""Short names for the array types used throughout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Float32s = NDArray[np.float32]
Floats = NDArray[np.float64]
Indices = NDArray[np.int32]
Size = tuple[int, int]  # (width, height) in pixels
