"""The localiser node's inputs other than the camera: attitude, height, odometry and priors."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from geometry_msgs.msg import PoseWithCovarianceStamped
from sensor_msgs.msg import Imu, NavSatFix, Range
from std_msgs.msg import Float64

from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.core.types import View
from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Floats
from corr_ros.io.messages.transform_tree import (
    list_ancestors,
    normalise_frame_id,
    parse_pose_message,
)
from corr_ros.io.readers.auxiliary_sensors import AuxiliarySensorHistory
from corr_ros.localisation.pinhole import compute_heading_rad
from corr_ros.pipelines.locate import Localiser
from corr_ros.pipelines.locate_sensors import add_gnss_message, convert_compass_heading
from corr_ros.ros.nodes.base import StageNode
from corr_ros.ros.topics import AdaptiveSubscription
from corr_ros.ros.transforms import JOINT_TOLERANCE_NS, TfInterface

_MAX_MEASUREMENT_COUNT = 1000
_MIN_ODOMETRY_INTERVAL_NS = 10_000_000


class LocaliserSensors:
    """Callbacks only store messages, because they may run while the localiser is busy."""

    def __init__(self, node: StageNode, transforms: TfInterface) -> None:
        self._node, self._transforms, self._config = node, transforms, node.config
        self._warn = node.diagnostics.add_warning
        self._history = AuxiliarySensorHistory(
            transforms.lookup_frame_from_camera, _MAX_MEASUREMENT_COUNT
        )
        self._priors: deque[tuple[Any, int]] = deque(maxlen=_MAX_MEASUREMENT_COUNT)
        self._heading_deg, self._heading_stamp_ns = math.nan, 0
        self._odometry_stamp_ns = 0
        self._base_from_camera: Floats | None = None
        localiser, navigation = self._config.localiser, self._config.navigation
        inputs: dict[str, tuple[list[Any], str, Callable[[Any, int], None]]] = {
            "attitude": ([Imu], localiser.attitude_topic, self._history.add_attitude),
            "height": ([Range, Float64], localiser.height_topic, self._history.add_height),
            "heading": ([Float64], navigation.heading_topic, self._store_heading),
            "gnss": ([NavSatFix], navigation.gnss_topic, self._store_prior),
            "initial pose": ([PoseWithCovarianceStamped], "initialpose", self._store_prior),
        }
        self._subscriptions = {
            name: self._create_subscription(message_types, topic, store_message)
            for name, (message_types, topic, store_message) in inputs.items()
            if topic
        }

    def update_subscriptions(self) -> None:
        for subscription in self._subscriptions.values():
            subscription.update_subscriptions()

    def update_localiser(self, localiser: Localiser, view: View) -> AuxiliaryMeasurements:
        """Pass new odometry and priors to `localiser`, and return the measurements at `view`."""
        with suppress(InputError):  # reported when the pose is withheld
            self._base_from_camera = self._transforms.lookup_base_from_camera(view)
        if self._config.navigation.use_odometry and self._base_from_camera is not None:
            with suppress(InputError):  # reported when map -> odom is withheld
                self._forward_odometry(localiser)
        while self._priors:
            try:
                self._forward_prior(localiser, *self._priors.popleft())
            except InputError as error:
                self._warn("prior", f"a prior is ignored: {error}")
        age_ns = self._get_time_ns() - self._heading_stamp_ns
        heading_rad = convert_compass_heading(self._heading_deg, age_ns, self._base_from_camera)
        auxiliary = AuxiliaryMeasurements(
            heading_rad=heading_rad, base_from_camera=self._base_from_camera
        )
        try:
            measured = self._history.get_measurements(view)
        except InputError as error:
            self._warn("attitude", f"the attitude is not used: {error}")
            return auxiliary
        values = {"attitude": measured.down, "height": measured.height_m, "heading": heading_rad}
        for name, value in values.items():
            if value is None and (subscription := self._subscriptions.get(name)):
                self._warn(name, f"{subscription.topic} has no valid {name} near the image's stamp")
        return replace(auxiliary, down=measured.down, height_m=measured.height_m)

    def _forward_odometry(self, localiser: Localiser) -> None:
        """Forward the poses at the stamps of TF, whose interpolation would conceal gaps."""
        tree, frames = self._transforms.tree, self._config.ros
        self._transforms.lookup_transform(frames.odom_frame, frames.base_frame)
        chain = list_ancestors(tree.get_parent, frames.base_frame)
        below_odom = chain[: chain.index(frames.odom_frame)] if frames.odom_frame in chain else []
        stamps_ns: list[int] = next(filter(None, map(tree.get_stamps_ns, below_odom[::-1])), [])
        if stamps_ns and stamps_ns[-1] < self._odometry_stamp_ns:  # the clock stepped back
            self._odometry_stamp_ns = 0
        for stamp_ns in stamps_ns[bisect_right(stamps_ns, self._odometry_stamp_ns) :]:
            if stamp_ns - self._odometry_stamp_ns >= _MIN_ODOMETRY_INTERVAL_NS:
                self._odometry_stamp_ns = stamp_ns
                odom_from_base = tree.lookup_transform(
                    frames.odom_frame, frames.base_frame, stamp_ns, JOINT_TOLERANCE_NS
                )
                localiser.add_odometry(stamp_ns, odom_from_base)

    def _forward_prior(self, localiser: Localiser, message: Any, arrival_ns: int) -> None:
        if isinstance(message, NavSatFix):
            add_gnss_message(localiser.priors, message, arrival_ns)
            return
        frame_id, map_frame = (
            normalise_frame_id(message.header.frame_id),
            self._config.ros.map_frame,
        )
        if frame_id != map_frame:
            raise InputError(f"initialpose is in the frame {frame_id!r}; expected {map_frame!r}")
        map_from_base = parse_pose_message(message.pose.pose)
        east_variance_m2, north_variance_m2 = message.pose.covariance[[0, 7]]
        mounting = self._base_from_camera
        localiser.priors.set_initial_pose(
            map_from_base[:2, 3],
            3 * math.sqrt(max(0.0, east_variance_m2, north_variance_m2)),
            None if mounting is None else compute_heading_rad(map_from_base @ mounting),
        )

    def _store_heading(self, message: Float64, arrival_ns: int) -> None:
        if math.isfinite(message.data):
            self._heading_deg, self._heading_stamp_ns = message.data, arrival_ns

    def _store_prior(self, message: Any, arrival_ns: int) -> None:
        self._priors.append((message, arrival_ns))

    def _get_time_ns(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def _create_subscription(
        self, message_types: list[Any], topic: str, store_message: Callable[[Any, int], None]
    ) -> AdaptiveSubscription:
        return AdaptiveSubscription(
            self._node,
            message_types,
            [topic],
            lambda message: store_message(message, self._get_time_ns()),
        )
