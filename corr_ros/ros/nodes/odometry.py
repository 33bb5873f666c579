"""The odometry node: runs the same `Odometry` as replay, and publishes the motion of the base."""

from contextlib import closing

import numpy as np
from sensor_msgs.msg import Image

from corr_ros.core.config import update_config
from corr_ros.core.estimates import PoseEstimate
from corr_ros.core.types import Failure, Frame, Sensor, View
from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Floats
from corr_ros.msg import OdometryStatus
from corr_ros.odometry.base_odometry import BaseState
from corr_ros.pipelines.odometry import Odometry, OdometryStep
from corr_ros.ros.convert import create_view_header
from corr_ros.ros.diagnostics import DiagnosticIssue
from corr_ros.ros.frame_input import FrameInput
from corr_ros.ros.nodes.base import StageNode, monitor_stamp_filter
from corr_ros.ros.odometry.auxiliary_input import AuxiliaryInput
from corr_ros.ros.odometry.base_tracks import BaseTracks
from corr_ros.ros.odometry.imu_input import ImuInput
from corr_ros.ros.odometry.imu_rate_publisher import FrameSnapshot, ImuRatePublisher
from corr_ros.ros.odometry.publishers import OdometryPublishers
from corr_ros.ros.odometry.services import OdometryServices
from corr_ros.ros.odometry.slam_interface import SlamInterface
from corr_ros.ros.outputs import draw_odometry_msg
from corr_ros.ros.transforms import TfInterface

_PAUSED_MESSAGE = "paused; call the resume service"


class OdometryHandler:
    def __init__(self, node: StageNode) -> None:
        self.input = self
        self._node, self._config = node, node.config
        self._transforms = TfInterface(node)
        self._camera = FrameInput(node, self._transforms.lookup_transform)
        self._output = OdometryPublishers(node, self._transforms)
        self._imu_rate = ImuRatePublisher(node)
        self._imu = ImuInput(node, self._transforms.tree, self._imu_rate.publish_prediction)
        self._auxiliary = AuxiliaryInput(node, self._transforms)
        self._debug = node.create_lazy_publisher(Image, "~/debug_image")
        self._services = OdometryServices(node)
        self._tracks = BaseTracks(self._config.odometry.planar)
        self._slam = SlamInterface(node, self._transforms) if node.config.slam.is_active else None
        self._sensor: Sensor | None = None
        self._has_tracked = self._has_metric_pose = self._is_metric = False
        self._warn = node.diagnostics.add_warning

    def update_subscriptions(self) -> None:
        self._transforms.update_subscriptions()
        self._camera.update_subscriptions()
        if self._node.config.odometry.use_imu:
            self._imu.update_subscriptions(self._camera.streams)
        self._auxiliary.update_subscriptions()

    def explain_missing_input(self) -> str:
        return self._camera.explain_missing_input()

    def collect_issues(self) -> list[DiagnosticIssue]:
        return self._camera.collect_issues()

    def prepare(self) -> None:
        with closing(Odometry(self._config)) as odometry:
            (self._slam or odometry).warm_up()

    def process(self, item: tuple[Sensor, Frame]) -> None:
        sensor, frame = item
        frame = self._imu.attach_samples(frame)
        if self._services.is_paused:
            self._imu_rate.snapshot = None
            self._warn("paused", _PAUSED_MESSAGE)
            self._publish_status(self._create_status(frame.view, _PAUSED_MESSAGE))
            return
        self._apply_requests(sensor)
        restarts = self._odometry.gate.restart_count
        step = self._odometry.step(self._auxiliary.attach_measurements(frame))
        if not self._is_frame_accepted() or step is None:
            return
        if self._odometry.gate.restart_count != restarts:
            self._transforms.clear_dynamic()
        self._publish_step(step)
        self._debug.publish(draw_odometry_msg, frame, step.matches, step.pose, self._has_tracked)

    def _apply_requests(self, sensor: Sensor) -> None:
        restart_requests, pose_requests = (
            self._services.restart_requests,
            self._services.pose_requests,
        )
        if sensor != self._sensor or restart_requests:
            should_return_to_origin = restart_requests.pop() if restart_requests else True
            self._restart_odometry(sensor, np.eye(4) if should_return_to_origin else None)
        if pose_requests:
            self._tracks.metric.restart(pose_requests.pop())
            self._output.path.clear()

    def _restart_odometry(self, sensor: Sensor, odom_from_base: Floats | None) -> None:
        """Start a new odometry at `odom_from_base` (4, 4), or else at the last pose."""
        if self._sensor is not None:
            self._odometry.close()
        create_odometry = Odometry if self._slam is None else self._slam.restart_odometry
        config = update_config(self._config, {"odometry.mode": sensor})
        self._odometry: Odometry = create_odometry(config)
        self._is_frame_accepted = monitor_stamp_filter(self._odometry.gate, self._node.diagnostics)
        self._sensor, self._has_tracked = sensor, False
        self._has_metric_pose = self._is_metric = sensor != "mono"
        self._tracks.restart(sensor == "mono", odom_from_base)
        if odom_from_base is not None:
            self._output.path.clear()

    def _publish_step(self, step: OdometryStep) -> None:
        pose, status = step.pose, self._create_status(step.view)
        status.processing_ms = float(sum(step.timings_ms.values()))
        state = self._publish_pose(pose) if isinstance(pose, PoseEstimate) else pose
        if isinstance(state, Failure):
            self._imu_rate.snapshot = None
            status.state = status.STATE_LOST if self._has_tracked else status.STATE_WAITING
            status.reason = state.reason
            self._node.diagnostics.increment_counter("failed", f"no pose: {state.reason}")
        elif isinstance(pose, PoseEstimate):
            self._has_tracked = True
            self._has_metric_pose |= pose.is_metric
            imu_fault = pose.imu_fault or self._imu.error_message
            imu_warning = imu_fault and f"the IMU is not used: {imu_fault}"
            self._warn("estimate", pose.warning)
            self._warn("imu", imu_warning)
            status.state, status.reason = status.STATE_TRACKING, pose.warning or imu_warning
            status.is_metric = self._is_metric = bool(pose.is_metric)
            status.inliers = int(pose.inliers)
            status.is_keyframe = bool(pose.is_keyframe)
            status.is_recovered = bool(pose.is_recovered)
        if self._has_metric_pose and (isinstance(state, Failure) or not self._is_metric):
            self._output.publish_lost(step.view)
        self._publish_status(status)
        if isinstance(pose, PoseEstimate) and isinstance(state, BaseState):
            self._output.publish_visualisation(pose, state)

    def _publish_pose(self, pose: PoseEstimate) -> BaseState | Failure:
        """Publish the base's odometry. Return its state, which is metric if `pose` is."""
        try:
            base_from_camera = self._transforms.lookup_base_from_camera(pose.view)
        except InputError as error:
            self._tracks.skip_estimate(pose)
            return Failure(str(error))
        is_fixed = self._transforms.is_fixed(pose.view)
        metric, unscaled = self._tracks.step(pose, base_from_camera, is_fixed)
        snapshot = None
        if metric is not None:
            self._warn("tf", self._output.publish_metric(metric, pose.view.stamp_ns))
            if pose.inertial_state is not None and is_fixed:
                snapshot = FrameSnapshot(pose.inertial_state, metric, base_from_camera)
        self._imu_rate.snapshot = snapshot
        if unscaled is not None:
            self._output.publish_unscaled(unscaled, pose.view.stamp_ns)
        state = metric or unscaled
        assert state is not None
        if self._slam is not None:
            self._slam.publish_pose(pose, state, base_from_camera)
        return state

    def _create_status(self, view: View, reason: str = "") -> OdometryStatus:
        return OdometryStatus(
            header=create_view_header(view),
            reason=reason,
            sensor=self._sensor or "",
            is_metric=self._is_metric,
        )

    def _publish_status(self, status: OdometryStatus) -> None:
        status.resets = self._tracks.resets
        self._output.publish_status(status)
