"""The latched views of the SLAM map: keyframes, links, point cloud and occupancy grid."""

import time
from functools import partial

import numpy as np
from nav_msgs.msg import OccupancyGrid as OccupancyGridMessage
from nav_msgs.msg import Path
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header

from corr_ros.geometry.arrays import Floats
from corr_ros.geometry.poses import invert_pose
from corr_ros.geometry.similarities import remove_scales, transform_points
from corr_ros.pipelines.slam import Slam
from corr_ros.ros.convert import create_header
from corr_ros.ros.nodes.base import StageNode
from corr_ros.ros.pose_messages import create_point_cloud_msg, create_pose_stamped_msg
from corr_ros.slam.occupancy_grid import OccupancyGrid, OccupancyGridBuilder

_LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_MIN_PERIOD_S = 1.0
_MAX_LOAD = 0.2  # of the SLAM thread's time; a larger map is published less often
_MAX_KEYFRAME_COUNT = 1000  # in the path and in the cloud
_POINTS_PER_LINK = 12


class MapPublishers:
    """Builds and publishes its messages on the SLAM thread, after each change of the map."""

    def __init__(self, node: StageNode, slam: Slam) -> None:
        self._slam, self._backend = slam, slam.backend
        self._keyframes = node.create_publisher(Path, "~/keyframes", _LATCHED_QOS)
        self._links = node.create_publisher(PointCloud2, "~/keyframe_links", _LATCHED_QOS)
        self._cloud = node.create_publisher(PointCloud2, "~/map_cloud", _LATCHED_QOS)
        self._grid = node.create_publisher(OccupancyGridMessage, "map", _LATCHED_QOS)
        self._grid_builder = OccupancyGridBuilder(node.config.slam.grid, slam.backend.map.store)
        self._published_version: tuple[int, ...] = ()
        self._due_s = 0.0

    def request_update(
        self, frame_id: str, stamp_ns: int, base_from_camera: Floats, is_metric: bool
    ) -> None:
        """Publish in `frame_id`, unless nothing has changed or the SLAM thread is busy."""
        subscribers = [p.get_subscription_count() > 0 for p in (self._keyframes, self._cloud)]
        backend = self._backend
        version = backend.map.next_keyframe_id, backend.loop_closer.revision, *subscribers
        if version != self._published_version and time.monotonic() > self._due_s:
            header = create_header(stamp_ns, frame_id)
            if self._slam.submit_job(
                partial(self._publish_map, header, base_from_camera, is_metric)
            ):
                self._published_version = version

    def _publish_map(self, header: Header, base_from_camera: Floats, is_metric: bool) -> None:
        start_s, keyframe_map = time.monotonic(), self._backend.map
        graph, ros_map_from_map = keyframe_map.graph, keyframe_map.ros_map_from_map
        if ros_map_from_map is None or not len(graph.nodes):
            return
        poses = ros_map_from_map @ graph.poses
        is_shown = graph.find_mapped_nodes()
        nodes, own_poses = graph.nodes[is_shown], poses[is_shown]
        if is_metric and (
            grid := self._grid_builder.build_grid(nodes["keyframe_id"], own_poses, base_from_camera)
        ):
            self._grid.publish(_create_grid_msg(header, grid))
        link_indices = graph.find_indices(graph.edges["keyframe_ids"][graph.edges["is_link"]])
        ends = poses[link_indices[graph.find_reference_nodes()[link_indices[:, 0]]], :3, 3]
        link_points = np.linspace(ends[:, 0], ends[:, 1], _POINTS_PER_LINK).reshape(-1, 3)
        self._links.publish(create_point_cloud_msg(header, link_points))
        if self._keyframes.get_subscription_count():
            stride = -(-len(nodes) // _MAX_KEYFRAME_COUNT)
            base_poses = remove_scales(own_poses[::stride]) @ invert_pose(base_from_camera)
            stamped = zip(base_poses, nodes["stamp_ns"][::stride].tolist(), strict=True)
            messages = [create_pose_stamped_msg(header.frame_id, *each) for each in stamped]
            self._keyframes.publish(Path(header=header, poses=messages))
        if self._cloud.get_subscription_count():
            positions = keyframe_map.compute_point_cloud(_MAX_KEYFRAME_COUNT)
            self._cloud.publish(
                create_point_cloud_msg(header, transform_points(ros_map_from_map, positions))
            )
        self._due_s = start_s + max(_MIN_PERIOD_S, (time.monotonic() - start_s) / _MAX_LOAD)


def _create_grid_msg(header: Header, grid: OccupancyGrid) -> OccupancyGridMessage:
    message = OccupancyGridMessage(header=header)
    info = message.info
    info.map_load_time, info.resolution = header.stamp, float(grid.resolution_m)
    info.height, info.width = grid.cells.shape
    info.origin.position.x, info.origin.position.y = grid.origin_xy_m.tolist()
    message.data.frombytes(grid.cells.tobytes())
    return message
