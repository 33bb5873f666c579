"""The recent visual poses, which follow the corrections of their neighbouring keyframes."""

import numpy as np

from corr_ros.geometry.arrays import Array, Floats

_DURATION_S = 10.0
_IDENTITY = np.eye(6)
_SKEW_GENERATORS = np.cross(np.eye(3)[:, None], np.eye(3)).transpose(0, 2, 1).reshape(3, 9)
_ALIGNMENT_INTERVAL_S, _MAX_ALIGNMENT_GAP_S = 0.09, 0.5


class PoseHistory:
    """The window's parameters are one 6-vector per keyframe, then a rate since the newest.

    A pose's correction is interpolated linearly between its keyframes. Each correction is a
    translation and a rotation about the camera, in map axes.
    """

    def __init__(self, window_length: int) -> None:
        self.times_s = np.zeros(0)
        self.poses = np.zeros((0, 4, 4))
        self.covariances = np.zeros((0, 6, 6))
        self.has_translation = True  # otherwise the poses have a valid rotation only
        self.keyframe_count = 0
        self._keyframe_times_s = -1e9 + np.arange(window_length + 1.0)  # one is already fixed

    @property
    def parameter_count(self) -> int:
        return 6 * (len(self._keyframe_times_s) + 1)

    def add_pose(self, time_s: float, pose: Floats, covariance: Floats) -> None:
        start = np.searchsorted(self.times_s, time_s - _DURATION_S)
        self.times_s = np.append(self.times_s[start:], time_s)
        self.poses = np.concatenate([self.poses[start:], pose[None]])
        self.covariances = np.concatenate([self.covariances[start:], covariance[None]])

    def remove_poses(self, before_s: float) -> None:
        start = np.searchsorted(self.times_s, before_s)
        self.times_s, self.poses = self.times_s[start:], self.poses[start:]
        self.covariances = self.covariances[start:]

    def add_keyframe(self, time_s: float) -> Floats:
        """Slide the window to a keyframe at `time_s`. Return the old parameters from the new."""
        count = len(self._keyframe_times_s)
        old_from_new = np.eye(count + 1, k=-1)
        old_from_new[-1, -3:] = np.array([-1, 1, 0]) / (time_s - self._keyframe_times_s[-1])
        self._keyframe_times_s = np.append(self._keyframe_times_s[1:], time_s)
        self.keyframe_count += 1
        blocks = old_from_new[:, None, :, None] * _IDENTITY[:, None]  # np.kron is much slower
        return np.asarray(blocks.reshape(self.parameter_count, -1))

    def compute_weights(self, time_s: float) -> Floats:
        """Return the weight of each 6-vector parameter in the correction of a pose at `time_s`."""
        times_s = self._keyframe_times_s
        weights, index = np.zeros(len(times_s) + 1), int(np.searchsorted(times_s, time_s))
        if index == len(times_s):
            weights[-2:] = 1.0, time_s - times_s[-1]
        elif index > 0:
            fraction = (time_s - times_s[index - 1]) / (times_s[index] - times_s[index - 1])
            weights[index - 1 : index + 1] = 1 - fraction, fraction
        return weights

    def correct_poses(self, steps: Floats) -> Floats:
        """Apply the `steps` (K, 6) of the newest K keyframes. Return them as the parameters."""
        parameters = np.zeros((len(self._keyframe_times_s) + 1, 6))
        parameters[-1 - len(steps) : -1] = steps
        start = self.times_s.searchsorted(self._keyframe_times_s[0])  # older poses stay fixed
        times_s, poses = self.times_s[start:], self.poses[start:]
        corrections = np.array(
            [np.interp(times_s, self._keyframe_times_s, axis) for axis in parameters[:-1].T]
        ).T
        poses[:, :3, 3] += corrections[:, :3]
        skew_matrices = (corrections[:, 3:] @ _SKEW_GENERATORS).reshape(-1, 3, 3)
        poses[:, :3, :3] += skew_matrices @ poses[:, :3, :3]
        return parameters.ravel()

    def select_spaced_indices(self, start_s: float, end_s: float) -> Array:
        """Return the indices of poses from `start_s` to `end_s`, at least 0.09 s apart.

        Poses before an interval without tracking are omitted.
        """
        indices: list[int] = []
        next_s = start_s
        for index, time_s in enumerate(self.times_s.tolist()):
            if next_s <= time_s <= end_s:
                if time_s > next_s + _MAX_ALIGNMENT_GAP_S:
                    indices.clear()
                indices.append(index)
                next_s = time_s + _ALIGNMENT_INTERVAL_S
        return np.array(indices, np.int64)
