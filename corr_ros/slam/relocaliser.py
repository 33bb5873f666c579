"""The search for a query's place in the map: by a predicted pose, or by appearance."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from corr_ros.geometry.arrays import Array, Bools, Floats
from corr_ros.geometry.similarities import compute_scales, remove_scales
from corr_ros.slam.keyframe_map import KeyframeMap
from corr_ros.slam.pose_graph import UNBOUNDED_DRIFT, DriftBound
from corr_ros.slam.verification import LoopConstraint, LoopVerifier, PlaceQuery

# A view distance is the travel over the scene depth, plus the angle between the optical axes.
_MAX_VIEW_DISTANCE = 0.6
# Beyond it, a keyframe leaves much of the query unchecked, so other keyframes check that too.
_MAX_FULL_OVERLAP_DISTANCE, _CROSS_CHECK_COUNT = 0.4, 2
_MIN_SCORE = 1.0
_MIN_RELATIVE_SCORE = 0.3  # of the best candidate's score
_MAX_RANKED_COUNT = 50
_MAX_ALTERNATIVE_COUNT = 3
_SHARP_INLIER_FRACTION = 0.95  # required of a place that another one resembles
_SAME_POSE_TOLERANCE = 0.1  # in radians, scene depths and log scale
_MAX_CONFIRMED_DRIFT = 0.5  # scene depths; a prediction with a larger bound is not used
_MAX_RELATIVE_DRIFT = 0.1  # of the travel since a localisation, plus the scene depth


class DriftGate(NamedTuple):
    """Where the odometry allows a query to be."""

    map_from_query: Floats  # (4, 4) predicted similarity
    compute_bound: Callable[[int], DriftBound]  # of the prediction, relative to a node's index
    is_odometry: bool = True  # False: a user's hint, which confirms nothing


NO_GATE = DriftGate(np.eye(4), lambda _: UNBOUNDED_DRIFT)


class Relocaliser:
    """Finds the keyframes of `keyframe_map` that show the same place as a query."""

    def __init__(self, keyframe_map: KeyframeMap, verifier: LoopVerifier) -> None:
        self._map, self._verifier = keyframe_map, verifier

    def compute_view_distances(self, map_from_query: Floats) -> Floats:
        """Return the view distance of every node from the pose `map_from_query`."""
        graph = self._map.graph
        travel = np.linalg.norm(graph.poses[:, :3, 3] - map_from_query[:3, 3], axis=1)
        axes = graph.poses[:, :3, 2] / np.linalg.norm(graph.poses[:, :3, 2], axis=1, keepdims=True)
        cosines = axes @ remove_scales(map_from_query)[:3, 2]
        return np.asarray(travel / graph.compute_scene_depths() + np.arccos(cosines.clip(-1, 1)))

    def compute_pose(self, constraint: LoopConstraint) -> tuple[int, Floats]:
        """Return the index of the constraint's node, and the query's `map_from_query`."""
        index = int(self._map.graph.find_indices(constraint.keyframe_id))
        return index, self._map.graph.poses[index] @ constraint.keyframe_from_query

    def create_gate(self, map_from_query: Floats, travel: float) -> DriftGate:
        """Return the gate of a query at `travel`, in its own units, from a localised frame."""
        depths = self._map.graph.compute_scene_depths()

        def compute_bound(index: int) -> DriftBound:
            drift = _MAX_RELATIVE_DRIFT * (
                1 + travel * compute_scales(map_from_query) / depths[index]
            )
            return DriftBound(drift * depths[index], drift, drift)

        return DriftGate(map_from_query, compute_bound)

    def verify_neighbours(
        self, query: PlaceQuery, is_allowed: Bools, gate: DriftGate, max_count: int
    ) -> Iterator[LoopConstraint]:
        """Yield the constraints of the `max_count` nodes nearest to the predicted pose.

        A result far from the prediction is discarded: it may be another period of a texture.
        """
        distances = self.compute_view_distances(gate.map_from_query)
        indices = np.flatnonzero(is_allowed & (distances < _MAX_VIEW_DISTANCE))
        confirmed = (
            index
            for index in indices[np.argsort(distances[indices])[:_MAX_RANKED_COUNT]]
            if self._is_confirmed(index, gate)
        )
        for index in islice(confirmed, max_count):
            constraint = self._verify(query, index, gate, gate.map_from_query)
            if (
                constraint
                and constraint.is_verified
                and self._has_pose(constraint, gate.map_from_query)
            ):
                yield constraint

    def recognise_place(
        self,
        query: PlaceQuery,
        is_allowed: Bools,
        gate: DriftGate = NO_GATE,
        max_attempt_count: int = 8,
    ) -> LoopConstraint | None:
        """Return the constraint of the best verified candidate among the nodes `is_allowed`.

        Return None if none is verified, or if it is ambiguous within its component.
        """
        graph, candidates = self._map.graph, self._rank_candidates(query, is_allowed)
        travel = np.linalg.norm(graph.poses[:, :3, 3] - gate.map_from_query[:3, 3], axis=1)
        min_drift = travel - _MAX_VIEW_DISTANCE * graph.compute_scene_depths()

        def is_reachable(index: int) -> bool:
            return bool(min_drift[index] < gate.compute_bound(index).translation)

        remaining, rejected = filter(is_reachable, candidates), list[LoopConstraint]()
        for index in islice(remaining, max_attempt_count):
            if (constraint := self._verify(query, index, gate)) is None:
                continue
            if constraint.is_verified and self._passes_cross_check(
                query, constraint, is_allowed, gate
            ):
                alternatives = self._verify_alternatives(query, constraint, remaining, gate)
                is_ambiguous = any(
                    self._is_ambiguous_with(each, constraint)
                    for each in chain(rejected, alternatives)
                )
                return None if is_ambiguous else constraint
            rejected.append(constraint)
        return None

    def _passes_cross_check(
        self, query: PlaceQuery, constraint: LoopConstraint, is_allowed: Bools, gate: DriftGate
    ) -> bool:
        """Return whether no keyframe near the pose of `constraint` shows a changed region.

        Only sharp images are checked: in others, an oblique view has clusters of misses anyway.
        """
        if constraint.inlier_fraction < _SHARP_INLIER_FRACTION:
            return True
        graph, (index, map_from_query) = self._map.graph, self.compute_pose(constraint)
        distances = self.compute_view_distances(map_from_query)
        if distances[index] < _MAX_FULL_OVERLAP_DISTANCE or self._is_confirmed(index, gate):
            return True
        is_other = is_allowed & ~graph.nodes["is_redundant"] & (distances < 2 * _MAX_VIEW_DISTANCE)
        is_other &= graph.nodes["component_id"] == graph.nodes["component_id"][index]
        is_other[index] = False
        indices = np.flatnonzero(is_other)[np.argsort(distances[is_other])[:_CROSS_CHECK_COUNT]]
        checks = (self._verify(query, each, gate, map_from_query) for each in indices)
        return not any(check and check.is_changed for check in checks)

    def _verify_alternatives(
        self, query: PlaceQuery, best: LoopConstraint, candidates: Iterator[int], gate: DriftGate
    ) -> Iterator[LoopConstraint]:
        """Yield the constraints of the first `candidates` far from `best` and from each other."""
        is_elsewhere = self.compute_view_distances(self.compute_pose(best)[1]) > _MAX_VIEW_DISTANCE
        for index in islice((i for i in candidates if is_elsewhere[i]), _MAX_ALTERNATIVE_COUNT):
            if (alternative := self._verify(query, index, gate)) is not None:
                yield alternative
            distances = self.compute_view_distances(self._map.graph.poses[index])
            is_elsewhere &= distances > _MAX_VIEW_DISTANCE / 2

    def _is_ambiguous_with(self, alternative: LoopConstraint, best: LoopConstraint) -> bool:
        """Return whether `alternative` is another place, which `best` does not clearly exclude."""
        graph, (index, map_from_query) = self._map.graph, self.compute_pose(best)
        component_ids = graph.nodes["component_id"]
        is_comparable = (
            component_ids[graph.find_indices(alternative.keyframe_id)] == component_ids[index]
        )
        is_supported = alternative.is_verified or best.inlier_fraction < _SHARP_INLIER_FRACTION
        return bool(
            is_comparable and is_supported and not self._has_pose(alternative, map_from_query)
        )

    def _rank_candidates(self, query: PlaceQuery, is_allowed: Bools) -> Array:
        """Return the indices of the allowed nodes that resemble `query`, best first."""
        if not is_allowed.any():
            return np.zeros(0, np.int64)
        keyframe_ids, scores = self._map.index.find_candidates(query.descriptors)
        indices = self._map.graph.find_indices(keyframe_ids)
        indices, scores = indices[is_allowed[indices]], scores[is_allowed[indices]]
        min_score = max(_MIN_SCORE, _MIN_RELATIVE_SCORE * scores.max(initial=0))
        return np.asarray(indices[scores >= min_score][:_MAX_RANKED_COUNT])

    def _verify(
        self, query: PlaceQuery, index: int, gate: DriftGate, map_from_query: Floats | None = None
    ) -> LoopConstraint | None:
        """Verify the node `index`, from the pose `map_from_query` or else by feature matching."""
        node, bound = self._map.graph.nodes[index], gate.compute_bound(index)
        pose = None
        if map_from_query is not None:
            pose = remove_scales(np.linalg.solve(node["map_from_camera"], map_from_query))
        constraint = self._verifier.verify_candidate(
            query, node, self._is_confirmed(index, gate), pose
        )
        if constraint is None:
            return None
        measured = self.compute_pose(constraint)[1]
        is_plausible = bound.contains(gate.map_from_query, measured, constraint.has_scale)
        return constraint if is_plausible else None

    def _is_confirmed(self, index: int, gate: DriftGate) -> bool:
        """Return whether the odometry rules out a look-alike of the node `index`."""
        node = self._map.graph.nodes[index]
        max_drift = (
            _MAX_CONFIRMED_DRIFT * node["scene_depth"] * compute_scales(node["map_from_camera"])
        )
        return bool(gate.is_odometry and gate.compute_bound(index).translation < max_drift)

    def _has_pose(self, constraint: LoopConstraint, map_from_query: Floats) -> bool:
        index, measured = self.compute_pose(constraint)
        depth = self._map.graph.compute_scene_depths()[index]
        bound = DriftBound(_SAME_POSE_TOLERANCE * depth, _SAME_POSE_TOLERANCE, _SAME_POSE_TOLERANCE)
        return bound.contains(map_from_query, measured, constraint.has_scale)
