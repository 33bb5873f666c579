"""The localiser's inputs other than the camera: conversion of messages, and reading from a bag."""

import math
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.core.types import View
from corr_ros.errors import InputError, TransformLookupError
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import convert_vector_to_rotation
from corr_ros.io.ground_truth.pose_topics import (
    NAV_SAT_FIX_TYPE,
    compose_transform_chain,
    is_constant,
    read_transform_edges,
)
from corr_ros.io.messages.camera_info import get_header_stamp_ns
from corr_ros.io.messages.camera_topics import TF_TYPES
from corr_ros.io.readers.auxiliary_sensors import read_auxiliary_sensors, read_topic_messages
from corr_ros.io.readers.bag import BagSource
from corr_ros.io.readers.base import Source
from corr_ros.localisation.navigation.priors import SearchPriors
from corr_ros.localisation.pinhole import compute_heading_rad
from corr_ros.metrics.trajectory import Trajectory
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.locate import Localiser

_MAX_HEADING_AGE_NS = 1_000_000_000
_ODOMETRY_LOOKAHEAD_NS = 200_000_000  # so that a frame's pose is interpolated


def add_gnss_message(priors: SearchPriors, message: Any, arrival_ns: int) -> None:
    """Add the NavSatFix `message` if it has a fix. Raise InputError for invalid coordinates."""
    if message.status.status >= 0:
        covariance = np.reshape(message.position_covariance, (3, 3))[:2, :2]
        priors.add_gnss_fix(
            get_header_stamp_ns(message.header) or arrival_ns,
            message.latitude,
            message.longitude,
            covariance if message.position_covariance_type else None,
        )


def convert_compass_heading(
    heading_deg: float, age_ns: int, base_from_camera: Floats | None
) -> float | None:
    """Return the image's heading in radians for the body's `heading_deg`; None if unusable."""
    if base_from_camera is None or not math.isfinite(heading_deg):
        return None
    map_from_base = convert_vector_to_rotation([0, 0, math.radians(90 - heading_deg)])
    heading_rad = compute_heading_rad(map_from_base @ base_from_camera[:3, :3])
    return heading_rad if abs(age_ns) < _MAX_HEADING_AGE_NS else None


class RecordedSensors:
    """The attitude, height, GNSS, compass and TF odometry of `source`, as the node uses them.

    Raise InputError if `source` lacks a topic that `config` names.
    """

    def __init__(self, source: Source, config: PipelineConfig) -> None:
        localiser, navigation, frames = config.localiser, config.navigation, config.ros
        self._history = read_auxiliary_sensors(
            source, localiser.attitude_topic, localiser.height_topic, *frames.camera_mounting
        )
        self._gnss_messages, self._heading_messages = (
            deque(read_topic_messages(source, topic, (message_type,)) if topic else ())
            for topic, message_type in (
                (navigation.gnss_topic, NAV_SAT_FIX_TYPE),
                (navigation.heading_topic, "std_msgs/msg/Float64"),
            )
        )
        self._heading_deg, self._heading_stamp_ns = math.nan, 0
        self._mounting = frames.camera_mounting.base_from_camera
        self._camera_poses: Trajectory | None = None  # in the base
        self._odometry: deque[tuple[int, Floats]] = deque()
        self.notes: list[str] = []  # for the user
        self._warning_patterns: set[str] = set()
        if isinstance(source, BagSource) and (navigation.use_odometry or navigation.heading_topic):
            self._read_transforms(source, config)

    def update_localiser(self, localiser: Localiser, view: View) -> AuxiliaryMeasurements:
        """Pass the odometry and GNSS until `view` to `localiser`, and return its measurements."""
        stamp_ns, base_from_camera = view.stamp_ns, self._lookup_mounting(view.stamp_ns)
        while self._odometry and self._odometry[0][0] <= stamp_ns + _ODOMETRY_LOOKAHEAD_NS:
            sample = self._odometry.popleft()
            if base_from_camera is not None:
                localiser.add_odometry(*sample)
        while self._gnss_messages:
            message, arrival_ns = self._gnss_messages[0]
            if (get_header_stamp_ns(message.header) or arrival_ns) > stamp_ns:
                break
            with suppress(InputError):
                add_gnss_message(localiser.priors, *self._gnss_messages.popleft())
        while self._heading_messages and self._heading_messages[0][1] <= stamp_ns:
            message, self._heading_stamp_ns = self._heading_messages.popleft()
            self._heading_deg = message.data
        age_ns = stamp_ns - self._heading_stamp_ns
        return replace(
            self._history.get_measurements(view),
            heading_rad=convert_compass_heading(self._heading_deg, age_ns, base_from_camera),
            base_from_camera=base_from_camera,
        )

    def record_warning(self, frame_name: str, warning: str) -> None:
        """Add a `Location.warning` to `notes`, unless one differed from it only in its numbers."""
        if warning and (pattern := re.sub(r"[\d.]+", "", warning)) not in self._warning_patterns:
            self._warning_patterns.add(pattern)
            self.notes.append(f"first at {frame_name}: {warning}")

    def _lookup_mounting(self, stamp_ns: int) -> Floats | None:
        """As in the node, the last known mounting applies while TF has none."""
        if self._camera_poses is not None:
            poses, is_known = self._camera_poses.interpolate_poses([stamp_ns])
            self._mounting = poses[0] if is_known[0] else self._mounting
        return self._mounting

    def _read_transforms(self, source: BagSource, config: PipelineConfig) -> None:
        frames = config.ros
        topics = [topic.name for topic in source.bag.topics.values() if topic.type in TF_TYPES]
        edges = read_transform_edges(source.bag, topics)
        if self._mounting is None:
            with suppress(TransformLookupError):
                poses = compose_transform_chain(edges, frames.base_frame, source.frame_id)
                if is_constant(poses):
                    self._mounting = poses.world_from_camera[0]
                else:
                    self._camera_poses = poses
        has_mounting = self._mounting is not None or self._camera_poses is not None
        remedy = f"needs a transform from {frames.base_frame} to the camera; set ros.mounting"
        if config.navigation.heading_topic and not has_mounting:
            raise InputError(f"{source.path}: the heading {remedy}")
        if not config.navigation.use_odometry:
            return
        with suppress(TransformLookupError):
            poses = compose_transform_chain(edges, frames.odom_frame, frames.base_frame)
            self._odometry.extend(
                zip(poses.stamps_ns.tolist(), poses.world_from_camera, strict=True)
            )
            usage = (
                "is fused; navigation.use_odometry=false disables it" if has_mounting else remedy
            )
            self.notes.append(f"{frames.odom_frame} -> {frames.base_frame} on TF {usage}")
