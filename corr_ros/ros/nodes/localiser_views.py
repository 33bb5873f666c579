"""The localiser node's outputs for RViz: the map, the track, and the photo over the map."""

import numpy as np
from nav_msgs.msg import OccupancyGrid, Path
from sensor_msgs.msg import Image

from corr_ros.core.estimates import Position
from corr_ros.core.types import Frame
from corr_ros.geometry.arrays import Floats
from corr_ros.localisation.overlay import draw_photo_over_map, render_map_overview
from corr_ros.localisation.pinhole import Undistorter
from corr_ros.pipelines.locate import open_map
from corr_ros.ros.convert import create_header, image_to_msg
from corr_ros.ros.nodes.base import StageNode
from corr_ros.ros.pose_messages import BoundedPath
from corr_ros.ros.topics import STATIC_QOS

_MAP_SIDE_PX = 1024
_PERIOD_NS = 1_000_000_000


class LocaliserViews:
    """Has its own handle of the map, because the search reads the localiser's on another thread."""

    def __init__(self, node: StageNode) -> None:
        self._geo_map, self._map_frame = open_map("", node.config), node.config.ros.map_frame
        self._map_publisher = node.create_publisher(OccupancyGrid, "~/map", STATIC_QOS)
        self._path_publisher = node.create_lazy_publisher(Path, "~/path")
        self._image_publisher = node.create_lazy_publisher(Image, "~/debug_image")
        self._path = BoundedPath(node.config.ros.path_poses)
        self._undistorter: Undistorter | None = None
        self._period_index = -1

    def publish_map(self) -> None:
        """Publish the latched map as a grid, which RViz draws from white at 0 to black at 100."""
        bounds_m = self._geo_map.bounds_m
        image, ground_from_image = render_map_overview(self._geo_map, bounds_m, _MAP_SIDE_PX)
        grid = OccupancyGrid(header=create_header(0, self._map_frame))
        grid.info.height, grid.info.width = image.shape
        grid.info.resolution = float(ground_from_image[0, 0])
        corner = grid.info.origin.position
        corner.x, corner.y, _ = (ground_from_image @ [-0.5, len(image) - 0.5, 1]).tolist()
        grid.info.origin.orientation.w = 1.0
        cells = np.where(image < 0, -1, np.round(100 * (1 - image))).astype(np.int8)
        grid.data.frombytes(cells[::-1].tobytes())
        self._map_publisher.publish(grid)

    def publish_position(self, frame: Frame, position: Position) -> None:
        """Publish the camera's track and the debug image, once per `_PERIOD_NS`."""
        if (period_index := frame.view.stamp_ns // _PERIOD_NS) == self._period_index:
            return
        self._period_index = period_index
        self._path.add_pose(frame.view.stamp_ns, self._map_frame, position.map_from_camera)
        self._path_publisher.publish(self._path.to_msg)
        self._image_publisher.publish(self._draw_debug_image, frame, position.map_from_camera)

    def _draw_debug_image(self, frame: Frame, map_from_camera: Floats) -> Image:
        camera, size = frame.view.camera, frame.view.size
        assert camera is not None  # a frame without one has no position
        if self._undistorter is None or not self._undistorter.is_valid_for(camera, size):
            self._undistorter = Undistorter(camera, size)
        overlay = draw_photo_over_map(
            self._geo_map, frame.image, self._undistorter, map_from_camera
        )
        return image_to_msg(overlay, frame.view)
