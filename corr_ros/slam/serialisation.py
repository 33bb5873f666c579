"""Conversion of a map to and from the header and the members of a map file."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from corr_ros.core.keyframes import KEYFRAME_POINT_DTYPE
from corr_ros.core.types import View
from corr_ros.geometry.camera import Camera
from corr_ros.slam.keyframe_map import KeyframeMap
from corr_ros.slam.keyframe_store import KeyframeData, decode_image
from corr_ros.slam.place_recognition import compute_descriptors, get_descriptor_version
from corr_ros.slam.pose_graph import EDGE_DTYPE, NODE_DTYPE, PoseGraph

_SUFFIXES = "points", "jpg", "descriptors", "range_points"  # of the fields of KeyframeData


def serialise_map(
    keyframe_map: KeyframeMap, graph: PoseGraph
) -> tuple[dict[str, Any], Iterator[tuple[str, bytes]]]:
    """Return the header and the named members for the keyframes of `graph`."""
    keyframe_ids = graph.nodes["keyframe_id"].tolist()
    camera_indices: dict[Camera | None, int] = {}
    for keyframe_id in keyframe_ids:
        camera_indices.setdefault(keyframe_map.store.views[keyframe_id].camera, len(camera_indices))
    ros_map_from_map = keyframe_map.ros_map_from_map
    header = {
        "descriptor_version": get_descriptor_version(),
        "next_keyframe_id": keyframe_map.next_keyframe_id,
        "ros_map_from_map": None if ros_map_from_map is None else ros_map_from_map.tolist(),
        "cameras": [
            {
                "k": c.k.tolist(),
                "distortion": c.distortion.tolist(),
                "model": c.model,
                "size": c.size,
            }
            for c in filter(None, camera_indices)
        ],
        "keyframe_cameras": [
            camera_indices[keyframe_map.store.views[i].camera] for i in keyframe_ids
        ],
    }

    def generate_members() -> Iterator[tuple[str, bytes]]:
        yield "nodes", graph.nodes.tobytes()
        yield "edges", graph.edges.tobytes()
        for keyframe_id in keyframe_ids:
            yield from zip(
                _name_members(keyframe_id), keyframe_map.store.read_data(keyframe_id), strict=True
            )

    return header, generate_members()


def deserialise_map(header: dict[str, Any], read_member: Callable[[str], bytes]) -> KeyframeMap:
    """Return the map, with its reference component fixed. Raises ValueError for invalid content.

    Descriptors of another ORB pattern are computed again from the images.
    """
    nodes = np.frombuffer(bytearray(read_member("nodes")), NODE_DTYPE)
    edges = np.frombuffer(bytearray(read_member("edges")), EDGE_DTYPE)
    next_keyframe_id = int(header["next_keyframe_id"])
    keyframe_map = KeyframeMap(
        PoseGraph(nodes, edges), next_keyframe_id=next_keyframe_id, loaded_count=len(nodes)
    )
    _check_graph(keyframe_map)
    nodes["is_fixed"] = keyframe_map.graph.find_reference_nodes()
    if header["ros_map_from_map"] is not None:
        keyframe_map.ros_map_from_map = np.array(header["ros_map_from_map"], float).reshape(4, 4)
    views = []
    for fields in header["cameras"]:
        width, height = fields["size"]
        camera = Camera(fields["k"], fields["distortion"], fields["model"], (width, height))
        views.append(View((width, height), camera=camera))
    is_current = header["descriptor_version"] == get_descriptor_version()
    for keyframe_id, index in zip(
        nodes["keyframe_id"].tolist(), header["keyframe_cameras"], strict=True
    ):
        data = KeyframeData(*map(read_member, _name_members(keyframe_id)))
        if len(data.points) % KEYFRAME_POINT_DTYPE.itemsize or not data.image:
            raise ValueError(f"keyframe {keyframe_id} is truncated")
        if not is_current:
            data = data._replace(
                descriptors=compute_descriptors(decode_image(data.image)).tobytes()
            )
        keyframe_map.add_keyframe_data(keyframe_id, views[index], data)
    return keyframe_map


def _name_members(keyframe_id: int) -> list[str]:
    return [f"keyframes/{keyframe_id}.{suffix}" for suffix in _SUFFIXES]


def _check_graph(keyframe_map: KeyframeMap) -> None:
    nodes, edges = keyframe_map.graph.nodes, keyframe_map.graph.edges
    keyframe_ids = np.append(nodes["keyframe_id"], keyframe_map.next_keyframe_id)
    if (np.diff(keyframe_ids) <= 0).any() or not np.isin(
        edges["keyframe_ids"], keyframe_ids[:-1]
    ).all():
        raise ValueError("its keyframe IDs are inconsistent")
    poses = np.concatenate([nodes["map_from_camera"], edges["a_from_b"]])
    if not (np.isfinite(poses).all() and (np.linalg.det(poses) > 0).all()):
        raise ValueError("a pose is not a finite similarity")
