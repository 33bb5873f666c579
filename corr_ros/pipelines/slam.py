"""SLAM from settings. The node, replay and Python users all feed this class."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import RLock
from time import perf_counter
from typing import TypeVar

import numpy as np

from corr_ros.core.config import update_config
from corr_ros.core.estimates import PoseEstimate
from corr_ros.core.keyframes import SegmentState
from corr_ros.core.types import Failure, Frame
from corr_ros.errors import FileFormatError, InputError, SettingError
from corr_ros.geometry.arrays import Float32s, Floats
from corr_ros.geometry.similarities import remove_scales
from corr_ros.io.formats.slam_map import is_map_file, open_map_file, write_map_file
from corr_ros.io.trajectory_scale import TrajectoryAccumulator
from corr_ros.metrics.trajectory import Trajectory
from corr_ros.odometry.visual_odometry import VisualOdometry
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.odometry import Odometry, OdometryStep, build_recovery_stages
from corr_ros.pipelines.warm_up import create_sample_frames
from corr_ros.slam.backend import SlamBackend
from corr_ros.slam.keyframe_map import KeyframeMap
from corr_ros.slam.keyframe_recorder import KeyframeRecorder
from corr_ros.slam.serialisation import deserialise_map, serialise_map
from corr_ros.slam.trajectory import TrajectoryLog
from corr_ros.slam.verification import LoopVerifier
from corr_ros.slam.worker import BackgroundWorker

T = TypeVar("T")

_MAX_LINKED_BACKLOG = 50  # queued keyframes; later ones are only stored, so that the queue drains
_QUERY_INTERVAL_NS = 500_000_000  # between two attempts to localise a frame that is no keyframe
_STATIONARY_TIMEOUT_NS = 2_000_000_000  # without a keyframe, after which the window is delivered


def load_map(path: Path | str) -> KeyframeMap:
    """Return the map in the file `path`. Raises FileFormatError if it is damaged or empty."""
    with open_map_file(Path(path).expanduser()) as (header, read_member):
        keyframe_map = deserialise_map(header, read_member)
    if not len(keyframe_map.graph.nodes):
        raise FileFormatError(f"{path}: the map has no keyframes; its recording was never tracked")
    return keyframe_map


class Slam(Odometry):
    """Odometry that also closes loops and builds a map. `step` returns the odometry's own result.

    `map_path` names a saved map, and defaults to the setting `slam.map`. With `is_live`, the map is
    updated in a background thread and no trajectory is kept. Otherwise `step` updates it after
    tracking, so that the same frames give the same results.
    """

    def __init__(
        self,
        config: PipelineConfig | None = None,
        map_path: Path | str | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        super().__init__(config)
        map_path = map_path or self.config.slam.map
        self._is_extending = self.config.slam.mode == "extend"
        if not (map_path or self._is_extending):
            raise SettingError("slam.mode is localise, but no map is loaded", "slam.mode")
        keyframe_map = load_map(map_path) if map_path else KeyframeMap()
        self._recorder = self._observer = KeyframeRecorder(keyframe_map.next_keyframe_id)
        self._log = None if is_live else TrajectoryLog()
        self._odometry_poses = TrajectoryAccumulator()
        self._was_reset = False
        stages = build_recovery_stages(self.config) if is_live else self._stages  # not thread-safe
        verifier = LoopVerifier(self.config.odometry, stages, keyframe_map.store)
        self.backend = SlamBackend(keyframe_map, verifier, self._log)
        self._worker = BackgroundWorker(is_live)
        self._tracking_lock = RLock()  # `save_map` may be called from another thread
        self._query_stamp_ns, self._flush_stamp_ns = 0, math.inf
        self._segments: dict[int, SegmentState] = {}  # by ID, from that of the last record
        self._last_pose: tuple[SegmentState, Floats] | None = None  # with `world_from_camera`

    def step(self, frame: Frame) -> OdometryStep | None:
        """Track `frame` as `Odometry.step` does, then update the map."""
        with self._tracking_lock, self._worker.pause():
            step = super().step(frame)
            if step is None:
                return None
            start_s = perf_counter()
            self._update_map(frame, step)
        return replace(
            step, timings_ms={**step.timings_ms, "slam": 1e3 * (perf_counter() - start_s)}
        )

    @property
    def map_from_camera(self) -> Floats | None:
        """(4, 4) pose of the last frame in the map; None if it is not tracked or not localised."""
        alignment = self.backend.alignment
        if self._last_pose is None or not alignment.is_localised:
            return None
        segment, world_from_camera = self._last_pose
        if segment.segment_id != alignment.segment.segment_id:
            return None
        return remove_scales(alignment.map_from_segment @ segment.transform_pose(world_from_camera))

    def relocalise(self, frame: Frame) -> Floats | Failure:
        """Return the (4, 4) pose in the map of one image, which need not be tracked."""
        if frame.view.camera is None:
            reason = frame.view.camera_fault or "the camera has no calibration"
            return Failure(reason, frame.view.stamp_ns)
        pose = self._worker.call(partial(self.backend.localise_image, frame))
        reason = "no place of the map matches the image, or several do"
        return Failure(reason, frame.view.stamp_ns) if pose is None else pose

    def set_position_hint(self, position: Floats) -> None:
        """Search near the (3,) map `position` first, until a frame has been localised."""
        if not (self._is_extending and self.map_from_camera is not None):
            self._worker.submit(partial(setattr, self.backend, "hint_position", np.array(position)))

    def compute_trajectory(self) -> Trajectory:
        """Return all tracked frames after optimisation; with a loaded map, the localised ones.

        If SLAM has found nothing to correct, this is the odometry's trajectory.
        """
        if (log := self._log) is None:
            raise InputError("a Slam with is_live=True keeps no trajectory")
        backend = self.backend
        trajectory = self._call_when_optimised(lambda: log.compute_trajectory(backend.map.graph))
        if backend.loop_closer.has_corrections or backend.map.loaded_count or self._was_reset:
            return trajectory
        return self._odometry_poses.to_trajectory()

    def compute_point_cloud(self) -> Float32s:
        """Return the (N, 3) landmarks in the map frame, after optimisation."""
        return self._call_when_optimised(self.backend.map.compute_point_cloud)

    def save_map(self, path: Path | str) -> None:
        """Optimise the map and write it atomically. Only a map file is ever replaced."""
        path = Path(path).expanduser()
        if os.path.lexists(path) and not (path.is_file() and is_map_file(path)):
            raise InputError(f"{path} exists and is not a corr_ros map; choose another path")

        def write_map() -> None:
            graph = self.backend.loop_closer.create_reduced_graph()
            if not len(graph.nodes) and path.exists():
                raise InputError(f"the map has no keyframes yet, so it does not replace {path}")
            write_map_file(path, *serialise_map(self.backend.map, graph))

        self._call_when_optimised(write_map)

    def submit_job(self, job: Callable[[], object]) -> bool:
        """Run `job`, which may read `backend`, unless the map is busy. Return whether it runs."""
        with self._tracking_lock:
            if is_idle := not self._worker.count_pending_jobs():
                self._worker.submit(job)
        return is_idle

    def warm_up(self) -> None:
        """Compile or load every kernel, so that compilation delays no frame."""
        super().warm_up()
        warm_up_slam(self.config)

    def reset(self) -> None:
        """Restart the odometry at the origin. The map stays."""
        with self._tracking_lock:
            self._was_reset |= self._tracker is not None
            super().reset()
            self._last_pose = None

    def close(self) -> None:
        """Deliver the remaining keyframes, and end the odometry's thread. The map stays usable."""
        with self._tracking_lock:
            self._deliver_keyframes(should_flush=True)
            super().close()

    def _update_map(self, frame: Frame, step: OdometryStep) -> None:
        estimate, stamp_ns = step.pose, frame.view.stamp_ns
        is_idle = not self._worker.count_pending_jobs()
        self._last_pose = None
        if isinstance(estimate, PoseEstimate) and self._tracker is not None:
            segment = self._update_segment(estimate, self._tracker)
            if estimate.is_keyframe:
                self._flush_stamp_ns = stamp_ns + _STATIONARY_TIMEOUT_NS
        self._deliver_keyframes(stamp_ns > self._flush_stamp_ns)
        if not isinstance(estimate, PoseEstimate):
            return
        if self._log is not None:
            self._log.add_frame(segment, stamp_ns, estimate.world_from_camera)
            self._odometry_poses.add_pose(estimate)
        is_due = estimate.is_keyframe or abs(stamp_ns - self._query_stamp_ns) >= _QUERY_INTERVAL_NS
        is_needed = not (self._is_extending and self.backend.is_localised(segment.segment_id))
        if is_due and is_needed and is_idle and not estimate.is_bridged:
            self._query_stamp_ns, query = stamp_ns, Frame(frame.image.copy(), frame.view)
            arguments = query, estimate, segment, not self._is_extending
            self._worker.submit(partial(self.backend.localise_frame, *arguments))

    def _update_segment(self, estimate: PoseEstimate, tracker: VisualOdometry) -> SegmentState:
        """Return the state of the segment in which `estimate` was tracked, and store it."""
        # During a handover, a bridged pose belongs to the old segment.
        segment_id = self._recorder.segment_id if tracker.is_anchored else max(self._segments)
        previous = self._segments.get(segment_id)
        segment = self._segments[segment_id] = SegmentState(
            segment_id,
            tracker.world_from_segment,
            tracker.sensor != "mono",
            estimate.is_metric,
            estimate.gravity,
            estimate.is_bridged if previous is None else previous.is_continuous,
        )
        self._last_pose = segment, estimate.world_from_camera
        return segment

    def _deliver_keyframes(self, should_flush: bool) -> None:
        """Queue the finalised keyframes; with `should_flush`, those of the sliding window too."""
        if should_flush and self._tracker is not None:
            self._tracker.flush_keyframes()
            self._flush_stamp_ns = math.inf
        for record in self._recorder.pop_records(should_flush):
            if self._is_extending:
                segment = self._segments[record.segment_id]
                should_link = self._worker.count_pending_jobs() < _MAX_LINKED_BACKLOG
                self._worker.submit(
                    partial(self.backend.add_keyframe, record, segment, should_link)
                )
            self._segments = {i: s for i, s in self._segments.items() if i >= record.segment_id}

    def _call_when_optimised(self, job: Callable[[], T]) -> T:
        with self._tracking_lock:
            self._deliver_keyframes(should_flush=True)
        self._worker.call(self.backend.adjust_map)
        return self._worker.call(job)


def create_odometry(config: PipelineConfig) -> Odometry:
    """Return a `Slam` if the settings under `slam.` enable it, and else an `Odometry`."""
    return Slam(config) if config.slam.is_active else Odometry(config)


def warm_up_slam(config: PipelineConfig) -> None:
    """Compile or load the kernels that SLAM adds to the odometry, by joining two segments."""
    slam = Slam(
        update_config(config, {"slam.map": "", "slam.mode": "extend", "odometry.mode": "rgbd"})
    )
    frame = create_sample_frames()[0]
    for stamp_ns in range(2):
        view = replace(frame.view, stamp_ns=stamp_ns)
        slam.step(Frame(frame.image, view, depth_m=np.ones(frame.image.shape, np.float32)))
        slam.reset()
    slam.compute_trajectory()
