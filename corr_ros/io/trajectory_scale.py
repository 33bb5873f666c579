"""The trajectory of a finished run, at one scale even if that became known during the run."""

from array import array
from collections.abc import Iterable

import numpy as np

from corr_ros.core.estimates import PoseEstimate
from corr_ros.geometry.arrays import Array, Floats
from corr_ros.geometry.scale_smoothing import smooth_scales
from corr_ros.metrics.trajectory import Trajectory


class TrajectoryAccumulator:
    """Stores the poses of one run in 160 bytes each."""

    def __init__(self, poses: Iterable[PoseEstimate] = ()) -> None:
        self._matrices, self._stamps_ns, self._scales = array("d"), array("q"), array("d")
        self._is_metric, self._resets = array("b"), array("q")
        for pose in poses:
            self.add_pose(pose)

    def __len__(self) -> int:
        return len(self._stamps_ns)

    @property
    def needs_rescaling(self) -> bool:
        """Whether `to_trajectory` differs from the poses as they were reported."""
        return any(scale != 1 for scale in self._scales)

    def add_pose(self, pose: PoseEstimate) -> None:
        self._matrices.extend(pose.world_from_camera.ravel().tolist())
        self._stamps_ns.append(pose.view.stamp_ns)
        self._scales.append(pose.scale)
        self._is_metric.append(bool(pose.is_metric))
        self._resets.append(pose.resets)

    def to_trajectory(self) -> Trajectory:
        """Return the run at one scale. It is metric if each segment between resets became so."""
        poses, stamps_ns = np.array(self._matrices).reshape(-1, 4, 4), np.array(self._stamps_ns)
        is_metric, resets = np.array(self._is_metric, bool), np.array(self._resets)
        if self.needs_rescaling:
            poses = _rescale_poses(poses, stamps_ns, np.array(self._scales), is_metric, resets)
        return Trajectory(stamps_ns, poses, bool(np.isin(resets, resets[is_metric]).all()))


def _rescale_poses(
    world_from_camera: Floats, stamps_ns: Array, scales: Floats, is_metric: Array, resets: Array
) -> Floats:
    """Return `world_from_camera` (N, 4, 4) with each step at the best estimate of its scale.

    The other arguments (N,) are the fields of each `PoseEstimate`. A segment between resets that
    never became metric is unchanged.
    """
    result = world_from_camera.copy()
    positions = world_from_camera[:, :3, 3]
    steps = np.diff(positions, axis=0, prepend=positions[:1])
    for indices in np.split(np.arange(len(steps)), np.flatnonzero(np.diff(resets)) + 1):
        if len(metric := indices[is_metric[indices]]) == 0:
            continue
        start, first = indices[0], metric[0]
        if first > start:  # the position jumped there, by a scaling about the segment's start
            offset = positions[first - 1] - positions[start]
            steps[first] -= offset * (scales[first] / scales[first - 1] - 1)
        known = indices[first - start :]
        smoothed = smooth_scales(scales[known], stamps_ns[known])
        smoothed = np.pad(smoothed, (first - start, 0), mode="edge")
        steps[indices] *= (smoothed / scales[indices])[:, None]
    result[:, :3, 3] = positions[0] + steps.cumsum(axis=0)
    return result
