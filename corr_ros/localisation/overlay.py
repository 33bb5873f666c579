"""Images of the map for people: a photo over the map, and a north-up overview."""

import cv2
import numpy as np

from corr_ros.geometry.arrays import Array, Bytes, Float32s, Floats
from corr_ros.geometry.poses import make_pose
from corr_ros.geometry.warps import apply_homography, compute_resize_homography
from corr_ros.localisation.geo_map import GeoMap, make_north_up_homography
from corr_ros.localisation.ground_view import get_sample_grid, intersect_pixels
from corr_ros.localisation.pinhole import Undistorter

_SQUARES_PER_SIDE = 8
_GRID_SIDE_PX = 128  # the projection of the ground is interpolated on this grid
_FOOTPRINT_MARGIN = 0.15  # of its longer side
_PHOTO_TINT = np.array([0.7, 0.9, 1.0], np.float32)  # BGR
_OUTLINE_COLOUR, _CAMERA_COLOUR = (0, 159, 230), (233, 180, 86)  # BGR, of the Okabe-Ito palette


def render_map_overview(geo_map: GeoMap, bounds_m: Array, side_px: int) -> tuple[Float32s, Floats]:
    """Return the north-up map within `bounds_m` (2, 2), and its ground_from_image.

    The longer side has `side_px`. Values are in [0, 1], and -1 where there is no data.
    """
    low, high = bounds_m
    pixel_m = float((high - low).max()) / side_px
    width, height = np.maximum((high - low) / pixel_m, 2).round().astype(int).tolist()
    ground_from_image = make_north_up_homography(low[0], high[1], pixel_m)
    return geo_map.render_view(ground_from_image, (width, height)), ground_from_image


def stretch_contrast(image: Array) -> Array:
    """Return `image` in [0, 255], between its 1st and 99th percentiles. No data (< 0) becomes 0."""
    samples = image[::4, ::4]
    if not len(samples := samples[samples >= 0]):
        return np.zeros_like(image)
    low, high = np.percentile(samples, [1, 99]).tolist()
    return np.asarray((image - low) * (255 / max(high - low, 0.1 * high, 1e-3))).clip(0, 255)


def draw_photo_over_map(
    geo_map: GeoMap,
    image: Bytes,
    undistorter: Undistorter,
    map_from_optical: Floats,
    side_px: int = 512,
) -> Bytes:
    """Return a north-up BGR image of the map around the grey `image` (H, W).

    The orthorectified photo fills alternate squares of a chequerboard, so an error of
    `map_from_optical` breaks the lines that cross them. A cross marks the camera's position.
    """
    image, pinhole = undistorter(image), undistorter.pinhole
    map_from_camera = map_from_optical @ make_pose(undistorter.camera.image_from_optical.T)
    pixels = np.vstack([get_sample_grid(pinhole.size)[0], pinhole.corners])
    footprint_m = intersect_pixels(pinhole, map_from_camera, geo_map.ground, pixels)[:, :2]
    # An oblique view may reach the horizon.
    centre_m = np.median(footprint_m, axis=0)
    offsets_m = np.abs(footprint_m - centre_m).max(1)
    radius_m = min(offsets_m.max(), 4 * np.median(offsets_m)) * (1 + _FOOTPRINT_MARGIN)
    bounds_m = centre_m + np.array([[-radius_m], [radius_m]])
    map_view, ground_from_view = render_map_overview(geo_map, bounds_m, side_px)

    grid_size, size = (_GRID_SIDE_PX, _GRID_SIDE_PX), (side_px, side_px)
    ground_from_grid = ground_from_view @ compute_resize_homography(grid_size, size)
    xy_m = apply_homography(ground_from_grid, np.indices(grid_size).T.reshape(-1, 2))
    rays = np.column_stack([xy_m, geo_map.ground.get_elevation_m(xy_m)]) - map_from_camera[:3, 3]
    projected = rays @ (pinhole.k @ map_from_camera[:3, :3].T).T
    photo_xy = (projected[:, :2] / projected[:, 2:].clip(1e-6)).clip(-9, 9999).astype(np.float32)
    photo = cv2.remap(
        image.astype(np.float32),
        cv2.resize(photo_xy.reshape(*grid_size, 2), size),
        None,
        cv2.INTER_LINEAR,
        borderValue=(-1e6,),
    )
    is_in_photo = photo >= 0
    squares = np.arange(side_px) * _SQUARES_PER_SIDE // side_px
    is_odd_square = (squares[:, None] + squares) % 2 == 1
    canvas = np.where(
        (is_in_photo & (is_odd_square | (map_view < 0)))[..., None],
        stretch_contrast(photo)[..., None] * _PHOTO_TINT,
        stretch_contrast(map_view)[..., None],
    ).astype(np.uint8)
    outline = cv2.findContours(
        is_in_photo.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )[0]
    cv2.drawContours(canvas, outline, -1, _OUTLINE_COLOUR, 1, cv2.LINE_AA)
    camera_xy = apply_homography(np.linalg.inv(ground_from_view), map_from_camera[None, :2, 3])
    cv2.drawMarker(canvas, camera_xy[0].astype(int).tolist(), _CAMERA_COLOUR, thickness=2)
    return canvas
