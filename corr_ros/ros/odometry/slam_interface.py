"""SLAM in the odometry node: map -> odom, the save service and the `initialpose` hint."""

import time
from pathlib import Path
from threading import Thread

from geometry_msgs.msg import PoseStamped, PoseWithCovarianceStamped
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.task import Future
from std_srvs.srv import Trigger

from corr_ros.core.estimates import PoseEstimate
from corr_ros.core.stamps import StampFilter
from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose, make_pose
from corr_ros.io.messages.transform_tree import normalise_frame_id, parse_pose_message
from corr_ros.odometry.base_odometry import BaseState
from corr_ros.pipelines.config import PipelineConfig
from corr_ros.pipelines.slam import Slam
from corr_ros.ros.map_to_odom_publisher import MapToOdomPublisher
from corr_ros.ros.nodes.base import StageNode
from corr_ros.ros.odometry.map_publishers import MapPublishers
from corr_ros.ros.odometry.publishers import UNSCALED_SUFFIX
from corr_ros.ros.pose_messages import create_pose_stamped_msg
from corr_ros.ros.transforms import TfInterface

_NOT_LOCALISED_MESSAGE = "not localised in the map; drive to a mapped place, or set initialpose"


class SlamInterface:
    """Owns the node's `Slam`, which outlives resets of the odometry."""

    def __init__(self, node: StageNode, transforms: TfInterface) -> None:
        self._node, self._config = node, node.config
        self._slam = Slam(node.config, is_live=True)
        self._map_to_odom = MapToOdomPublisher(transforms, node.config.ros, "slam")
        self._map_publishers = MapPublishers(node, self._slam)
        self._pose = node.create_lazy_publisher(PoseStamped, "~/map_pose")
        self._map_from_odom: Floats | None = None
        self._hint: Floats | None = None  # map_from_base
        self._is_level = bool(self._config.slam.map)  # a loaded map's frame never changes
        # The default never replaces the map of an earlier run.
        self._save_path = self._config.slam.save_path or time.strftime("slam_map_%Y%m%d_%H%M%S")
        node.create_subscription(PoseWithCovarianceStamped, "initialpose", self._handle_hint, 1)
        # In the default group, the pending request would block the node's timers.
        group = MutuallyExclusiveCallbackGroup()
        node.create_service(Trigger, "~/save_map", self._handle_save, callback_group=group)

    def warm_up(self) -> None:
        """Compile or load the kernels of the odometry and of SLAM."""
        self._slam.warm_up()

    def restart_odometry(self, config: PipelineConfig) -> Slam:
        """Return the odometry, restarted with `config`. The map stays."""
        self._slam.reset()
        self._slam.config, self._slam.gate, self._map_from_odom = config, StampFilter(), None
        return self._slam

    def publish_pose(
        self, estimate: PoseEstimate, state: BaseState, base_from_camera: Floats
    ) -> None:
        """Publish the pose of the frame just tracked in the map, and the map if it has changed."""
        keyframe_map, stamp_ns = self._slam.backend.map, estimate.view.stamp_ns
        is_metric = estimate.is_metric and self._slam.backend.has_metric_map
        frame_id = self._config.ros.map_frame + ("" if is_metric else UNSCALED_SUFFIX)
        if not is_metric:
            base_from_camera = make_pose(base_from_camera[:3, :3])
        map_from_camera = self._slam.map_from_camera
        if keyframe_map.ros_map_from_map is None:  # the map's origin is the first camera pose
            keyframe_map.ros_map_from_map = base_from_camera
        if not self._is_level and estimate.gravity is not None and map_from_camera is not None:
            odom_from_camera, self._is_level = state.odom_from_base @ base_from_camera, True
            keyframe_map.ros_map_from_map = odom_from_camera @ invert_pose(map_from_camera)
        if (hint := self._hint) is not None:
            self._hint = None
            hint = invert_pose(keyframe_map.ros_map_from_map) @ hint @ base_from_camera
            self._slam.set_position_hint(hint[:3, 3])
        if map_from_camera is not None:
            map_from_base = (
                keyframe_map.ros_map_from_map @ map_from_camera @ invert_pose(base_from_camera)
            )
            self._pose.publish(create_pose_stamped_msg, frame_id, map_from_base, stamp_ns)
            self._map_from_odom = map_from_base @ invert_pose(state.odom_from_base)
        elif self._config.slam.map:  # a new map keeps the last transform until segments join
            self._map_from_odom = None
        warn = self._node.diagnostics.add_warning
        is_unlocalised = map_from_camera is None and self._slam.backend.has_keyframes
        warn("slam", _NOT_LOCALISED_MESSAGE if is_unlocalised else "")
        if is_metric and self._map_from_odom is not None:
            warn("map_tf", self._map_to_odom.publish_transform(self._map_from_odom, stamp_ns))
        assert estimate.view.camera is not None
        optical_from_image = make_pose(estimate.view.camera.image_from_optical.T)
        self._map_publishers.request_update(
            frame_id, stamp_ns, base_from_camera @ optical_from_image, is_metric
        )

    def _handle_hint(self, message: PoseWithCovarianceStamped) -> None:
        frame_id, map_frame = (
            normalise_frame_id(message.header.frame_id),
            self._config.ros.map_frame,
        )
        try:
            if frame_id not in ("", map_frame, map_frame + UNSCALED_SUFFIX):
                raise InputError(f"header.frame_id is {frame_id!r}; expected {map_frame!r}")
            self._hint = parse_pose_message(message.pose.pose)
        except InputError as error:
            self._node.diagnostics.add_warning("initialpose", f"initialpose is ignored: {error}")

    async def _handle_save(
        self, _: Trigger.Request, response: Trigger.Response
    ) -> Trigger.Response:
        """Respond once the map is written, while tracking and the other callbacks continue."""
        path = Path(self._save_path).expanduser().absolute()
        finished: Future[None] = Future()

        def save_map() -> None:
            try:
                self._slam.save_map(path)
                response.success, response.message = True, f"the map is saved as {path}"
            except Exception as error:
                response.message = f"the map is not saved: {error}"
                self._node.report_error(error)
            finished.set_result(None)

        Thread(target=save_map, name="corr_ros_save_map").start()
        await finished
        return response
