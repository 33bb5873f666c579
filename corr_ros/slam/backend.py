"""The state of SLAM on its worker thread: the map, and where the odometry's segment lies in it."""

import numpy as np

from corr_ros.core.estimates import PoseEstimate
from corr_ros.core.images import downscale_image
from corr_ros.core.keyframes import KeyframeRecord, SegmentState
from corr_ros.core.types import Frame
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.geometry.similarities import remove_scales, transform_points
from corr_ros.slam.keyframe_map import KeyframeMap, MapAlignment
from corr_ros.slam.loop_closer import LoopCloser
from corr_ros.slam.pose_graph import DriftBound
from corr_ros.slam.relocaliser import DriftGate, Relocaliser
from corr_ros.slam.trajectory import Anchor, TrajectoryLog
from corr_ros.slam.verification import LoopConstraint, LoopVerifier, PlaceQuery

_HINT_RADIUS_M = 1.5  # between the hint and the camera
_NEIGHBOUR_COUNT = 3


class SlamBackend:
    """Consumes keyframe records and query frames. One thread may call it at a time."""

    def __init__(
        self, keyframe_map: KeyframeMap, verifier: LoopVerifier, log: TrajectoryLog | None
    ) -> None:
        self.map, self._verifier, self._log = keyframe_map, verifier, log
        self._relocaliser = Relocaliser(keyframe_map, verifier)
        self.loop_closer = LoopCloser(keyframe_map, verifier, log.add_merge if log else None)
        self.alignment = MapAlignment(SegmentState(-1, np.eye(4)), np.eye(4), False)
        self.hint_position: Floats | None = None  # (3,) in the map; ends at a relocalisation
        self.has_metric_map = keyframe_map.graph.is_metric or not self.has_keyframes
        self._last_keyframe: tuple[SegmentState, Floats] | None = None  # `segment_from_camera`
        self._travel, self._position = 0.0, np.zeros(3)  # since and at the last query frame

    @property
    def has_keyframes(self) -> bool:
        """Whether the map has any keyframe. Any thread may read this."""
        return len(self.map.graph.nodes) > 0

    def is_localised(self, segment_id: int) -> bool:
        """Return whether `alignment` places that segment in the map. Any thread may call this."""
        alignment = self.alignment
        return alignment.segment.segment_id == segment_id and alignment.is_localised

    def adjust_map(self) -> None:
        """Run a global bundle adjustment if one is due, and update `alignment`."""
        self.loop_closer.adjust_map()
        self._align_with_last_keyframe()

    def add_keyframe(
        self, record: KeyframeRecord, segment: SegmentState, should_link: bool
    ) -> None:
        """Insert `record` into the map, and update `alignment` from its optimised pose."""
        is_localised = self.is_localised(segment.segment_id)
        map_from_segment = (
            self.alignment.map_from_segment
            if is_localised
            else self._predict_map_from_segment(segment)
        )
        self.loop_closer.add_keyframe(
            record, MapAlignment(segment, map_from_segment, is_localised), should_link
        )
        self.has_metric_map = self.map.graph.is_metric
        self._last_keyframe = segment, record.segment_from_camera
        self._align_with_last_keyframe()
        if self._log is not None:
            offsets = np.linalg.inv(record.tracked_poses)
            position_noise = record.scene_depth * record.noise_px / record.focal_px
            anchor = Anchor(record.view.stamp_ns, record.keyframe_id, offsets, position_noise)
            self._log.add_anchor(segment.segment_id, anchor)

    def localise_frame(
        self, frame: Frame, estimate: PoseEstimate, segment: SegmentState, should_anchor: bool
    ) -> None:
        """Update `alignment` from one tracked frame, without changing the map.

        With `should_anchor`, the result also corrects the logged trajectory.
        """
        assert frame.view.camera is not None
        if not self.has_keyframes:  # this segment starts the map
            self.alignment = MapAlignment(segment, self._predict_map_from_segment(segment), True)
            return
        optical_from_image = make_pose(frame.view.camera.image_from_optical.T)
        segment_from_image = segment.transform_pose(estimate.world_from_camera) @ optical_from_image
        image_from_segment = invert_pose(segment_from_image)
        image_from_world = image_from_segment @ np.linalg.inv(segment.world_from_segment)
        positions = transform_points(image_from_world, estimate.landmarks)
        query = self._create_query(frame, positions[positions[:, 2] > 0], segment.has_depth_sensor)
        self._travel += float(np.linalg.norm(segment_from_image[:3, 3] - self._position))
        self._position = segment_from_image[:3, 3]
        if self.is_localised(segment.segment_id) and self.hint_position is None:
            constraint = self._follow_prediction(query, segment_from_image)
        else:
            constraint = self._relocalise(query)
        if constraint is None or not constraint.has_scale:  # it would not place later frames
            return
        map_from_segment = self._relocaliser.compute_pose(constraint)[1] @ image_from_segment
        self.alignment, self._travel = MapAlignment(segment, map_from_segment, True), 0.0
        if should_anchor and self._log is not None:
            offsets = np.stack([constraint.keyframe_from_query @ image_from_segment] * 2)
            anchor = Anchor(frame.view.stamp_ns, constraint.keyframe_id, offsets)
            self._log.add_anchor(segment.segment_id, anchor)

    def localise_image(self, frame: Frame) -> Floats | None:
        """Return the (4, 4) pose of the optical frame of `frame`; None if it is not recognised."""
        constraint = self._relocalise(self._create_query(frame, np.zeros((0, 3)), False))
        if constraint is None or frame.view.camera is None:
            return None
        map_from_image = remove_scales(self._relocaliser.compute_pose(constraint)[1])
        return np.asarray(map_from_image @ make_pose(frame.view.camera.image_from_optical))

    def _predict_map_from_segment(self, segment: SegmentState) -> Floats:
        """Return the pose of `segment` if the odometry's world has not moved in the map."""
        previous, map_from_previous = self.alignment.segment, self.alignment.map_from_segment
        map_from_world = map_from_previous @ np.linalg.inv(previous.world_from_segment)
        return np.asarray(map_from_world @ segment.world_from_segment)

    def _align_with_last_keyframe(self) -> None:
        if self._last_keyframe is None:
            return
        segment, segment_from_camera = self._last_keyframe
        is_localised = bool(self.map.graph.find_reference_nodes()[-1])
        is_current = segment.segment_id >= self.alignment.segment.segment_id
        if is_current and (is_localised or not self.is_localised(segment.segment_id)):
            map_from_segment = self.map.graph.poses[-1] @ invert_pose(segment_from_camera)
            self.alignment = MapAlignment(segment, map_from_segment, is_localised)

    def _create_query(self, frame: Frame, positions: Floats, has_depth_sensor: bool) -> PlaceQuery:
        working_camera = self._verifier.get_working_camera(frame)
        image = downscale_image(frame.image, max(working_camera.size))
        return PlaceQuery(working_camera, image, positions, has_depth_sensor)

    def _relocalise(self, query: PlaceQuery) -> LoopConstraint | None:
        """Return the pose of `query` from its appearance; first near `hint_position`, if set."""
        is_allowed, constraint = self.map.graph.find_reference_nodes(), None
        if self.hint_position is not None:
            bound = DriftBound(_HINT_RADIUS_M, np.inf, np.inf)
            gate = DriftGate(make_pose(np.eye(3), self.hint_position), lambda _: bound, False)
            constraint = self._relocaliser.recognise_place(query, is_allowed, gate)
        constraint = constraint or self._relocaliser.recognise_place(query, is_allowed)
        if constraint is not None:
            self.hint_position = None
        return constraint

    def _follow_prediction(
        self, query: PlaceQuery, segment_from_image: Floats
    ) -> LoopConstraint | None:
        """Return the pose of `query` near the one that `alignment` predicts."""
        graph, predicted = self.map.graph, self.alignment.map_from_segment @ segment_from_image
        is_allowed = graph.find_mapped_nodes()
        gate = self._relocaliser.create_gate(predicted, self._travel)
        neighbours = self._relocaliser.verify_neighbours(query, is_allowed, gate, _NEIGHBOUR_COUNT)
        return next(neighbours, None) or self._relocaliser.recognise_place(query, is_allowed, gate)
