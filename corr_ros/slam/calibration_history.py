"""The corrections that each keyframe's rays have received, to update them to the latest ones."""

from dataclasses import dataclass

import numpy as np

from corr_ros.core.keyframes import KeyframeRecord
from corr_ros.frontend.ray_correction import FOCAL_SCALE_INDEX, RADIAL_INDEX
from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.slam.keyframe_store import KeyframeStore

_MIN_CHANGE = 1e-4


@dataclass(slots=True, eq=False)
class _AppliedCorrection:
    segment_id: int
    intrinsics: Floats  # (2,) the focal and the radial correction
    velocity: Floats  # (3,) in the camera frame
    readout_s: float = 0.0  # per unit of ray y, of the translation at `velocity`


class CalibrationHistory:
    """Covers the keyframes of this run. Those of a loaded map are final.

    The odometry's self-calibration converges while a segment grows. Bundle adjustment across a
    loop would otherwise take the difference between the early and the late values for motion.
    """

    def __init__(self) -> None:
        self._applied: dict[int, _AppliedCorrection] = {}  # by keyframe ID
        self._latest_intrinsics: dict[int, Floats] = {}  # by segment ID
        self._readout_s = 0.0
        self.has_rolling_shutter = False

    def add_keyframe(self, record: KeyframeRecord) -> None:
        """Store the corrections of `record`, which are the latest of its segment."""
        intrinsics = record.ray_correction[[FOCAL_SCALE_INDEX, RADIAL_INDEX]]
        self._latest_intrinsics[record.segment_id] = intrinsics
        self._applied[record.keyframe_id] = _AppliedCorrection(
            record.segment_id, intrinsics, record.velocity
        )
        self.has_rolling_shutter = record.has_rolling_shutter

    def remove_keyframe(self, keyframe_id: int) -> None:
        """Discard the entry of a keyframe that has left the map."""
        del self._applied[keyframe_id]

    def update_rays(self, store: KeyframeStore) -> None:
        """Apply each segment's latest intrinsics to the points of its keyframes in `store`."""
        for keyframe_id, applied in self._applied.items():
            latest = self._latest_intrinsics[applied.segment_id]
            focal_change, radial_change = change = latest - applied.intrinsics
            if np.abs(change).max() > _MIN_CHANGE:
                points = store.read_points(keyframe_id)
                squared_radii = np.square(points["ray"]).sum(axis=1, keepdims=True)
                points["ray"] *= 1 - focal_change - radial_change * squared_radii
                store.write_points(keyframe_id, points)
                applied.intrinsics = latest

    def get_shutter_motions(self, keyframe_ids: Array) -> tuple[Floats, Floats, Bools]:
        """Return (K, 3) velocities, (K, 6) uncorrected twists, and which keyframes are adjustable.

        A twist is the camera's motion per unit of ray y. All are zero for a global shutter.
        """
        velocities, twists = np.zeros((len(keyframe_ids), 3)), np.zeros((len(keyframe_ids), 6))
        is_adjustable = np.isin(keyframe_ids, [*self._applied]) & self.has_rolling_shutter
        for index in np.flatnonzero(is_adjustable):
            applied = self._applied[keyframe_ids[index]]
            velocities[index] = applied.velocity
            twists[index, :3] = (self._readout_s - applied.readout_s) * applied.velocity
        return velocities, twists, is_adjustable

    def set_readout(self, keyframe_ids: Array, change_s: float) -> None:
        """Change the readout time, and mark the rays of `keyframe_ids` as corrected for it."""
        if self.has_rolling_shutter:
            self._readout_s += change_s
            for keyframe_id in self._applied.keys() & keyframe_ids.tolist():
                self._applied[keyframe_id].readout_s = self._readout_s
