"""Matches, homographies, dense flow, odometry and map fixes from camera images."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corr_ros.core.estimates import PoseEstimate
    from corr_ros.core.types import Failure, Frame, Homography, Matches, Motion, TwoViewPose, View
    from corr_ros.core.warp import Warp
    from corr_ros.geometry.camera import Camera
    from corr_ros.pipelines.api import homography, match, relative_pose
    from corr_ros.pipelines.config import PipelineConfig
    from corr_ros.pipelines.dense import dense_match
    from corr_ros.pipelines.locate import Localiser
    from corr_ros.pipelines.odometry import Odometry
    from corr_ros.pipelines.slam import Slam
    from corr_ros.pipelines.stream import Pipeline

# Lets a checkout that shadows the installed package still find the generated corr_ros.msg.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.4.2"
__all__ = [
    "Camera",
    "Failure",
    "Frame",
    "Homography",
    "Localiser",
    "Matches",
    "Motion",
    "Odometry",
    "Pipeline",
    "PipelineConfig",
    "PoseEstimate",
    "Slam",
    "TwoViewPose",
    "View",
    "Warp",
    "dense_match",
    "homography",
    "match",
    "relative_pose",
]

_API_MODULES = (
    "core.types",
    "core.estimates",
    "core.warp",
    "pipelines.api",
    "pipelines.stream",
    "pipelines.odometry",
    "pipelines.dense",
    "pipelines.locate",
    "pipelines.slam",
)


def __getattr__(name: str) -> Any:
    """Import `name` on first use: the messages and `corr-ros --help` need no OpenCV or Numba."""
    if name in __all__:
        for module_name in _API_MODULES:
            if (
                value := getattr(importlib.import_module(f"{__name__}.{module_name}"), name, None)
            ) is not None:
                globals()[name] = value
                return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
