"""`corr-ros locate`, from files to files."""

import csv
import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from map_scenes import (
    CAMERA,
    compute_geodesic_error_m,
    convert_to_degrees,
    create_textured_ground,
    make_camera_pose,
    render_frame,
    write_reprojected_map,
)

from corr_ros.cli.main import main
from corr_ros.geometry.mounting import parse_mounting
from corr_ros.geometry.poses import convert_rotation_to_quaternion
from corr_ros.io.bags.writer import open_bag_writer
from corr_ros.io.formats.fixes import FixRow
from corr_ros.io.ground_truth.gnss import read_gnss_table
from corr_ros.io.messages.cdr import build_message
from corr_ros.io.messages.frame_messages import build_frame_messages
from corr_ros.io.messages.message_fields import build_header_fields, build_transform_stamped_fields
from corr_ros.pipelines.locate import Localiser

GROUND = create_textured_ground()
V1_FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "locate_v1"
POSES = {
    "=1+1.png": make_camera_pose(-90, 40, 60, 300, 8),
    "b <i>.png": make_camera_pose(80, -50, 75, 45, -6),
    "c.png": None,  # outside the map
    "d.png": make_camera_pose(60, -40, 75, 55, 3),
}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flight")
    (directory / "photos").mkdir()
    write_reprojected_map(
        directory / "map.tif", GROUND, "EPSG:32633"
    )  # its grid is three degrees off north
    matrix = {"rows": 3, "cols": 3, "data": CAMERA.k.ravel().tolist()}
    lens = {"distortion_model": "plumb_bob", "distortion_coefficients": {"data": [0.0] * 5}}
    camera = {"image_width": 480, "image_height": 360, "camera_matrix": matrix, **lens}
    (directory / "camera.yaml").write_text(yaml.safe_dump(camera))
    lines = ["file,latitude_deg,longitude_deg"]
    for name, pose in POSES.items():
        frame = (
            render_frame(create_textured_ground(1), make_camera_pose(0, 0))
            if pose is None
            else render_frame(GROUND, pose)
        )
        cv2.imwrite(str(directory / "photos" / name), frame.image)
        if pose is not None:
            lines.append("{},{},{}".format(name, *convert_to_degrees(*pose[:2, 3])))
    (directory / "photos" / "e.jpg").write_bytes(b"not an image")
    (directory / "gps.csv").write_text("\n".join(lines))
    return directory


def run_locate(input_directory, output, *extra_arguments, source="photos", camera=True):
    calibration = ["--camera", input_directory / "camera.yaml"] * camera
    arguments = [
        input_directory / source,
        "--map",
        input_directory / "map.tif",
        *calibration,
        "-o",
        output,
        *extra_arguments,
    ]
    return main(["locate", "--set", "localiser.refiner=structure", *map(str, arguments)])


def read_fix_rows(directory):
    return list(csv.DictReader((directory / "fixes.csv").read_text().splitlines()))


def read_json(directory, name):
    return json.loads((directory / name).read_text())


@pytest.fixture(scope="module")
def results_directory(input_directory):
    assert (
        run_locate(input_directory, input_directory / "out", "--truth", input_directory / "gps.csv")
        == 0
    )
    return input_directory / "out"


def test_directory_source_yields_one_row_per_photo(results_directory):
    *rows, unreadable = read_fix_rows(results_directory)
    assert list(rows[0])[:3] == ["file", "latitude_deg", "longitude_deg"]
    assert [row["file"] for row in rows] == ["'=1+1.png", "b <i>.png", "c.png", "d.png"]
    assert (unreadable["status"], unreadable["latitude_deg"]) == ("no_fix", "")
    for row, pose, heading_deg in zip(rows, POSES.values(), (300, 45, None, 55), strict=True):
        if pose is None:
            assert (row["latitude_deg"], row["longitude_deg"], row["status"]) == ("", "", "no_fix")
        else:
            assert compute_geodesic_error_m(row["latitude_deg"], row["longitude_deg"], pose) < 0.5
            assert float(row["heading_deg"]) == pytest.approx(heading_deg, abs=0.3)


@pytest.mark.parametrize("is_signal", [True, False])
def test_finished_rows_survive_sigterm_and_errors(
    input_directory, results_directory, tmp_path, monkeypatch, is_signal
):
    shutil.copytree(results_directory, output_directory := tmp_path / "out")
    step, stored_row_counts = Localiser.step, []

    def interrupt_second_frame(self, frame, aids):
        stored_row_counts.append(len(read_fix_rows(output_directory)))
        if len(stored_row_counts) == 2:
            if not is_signal:
                raise OSError("the source was unmounted")
            signal.raise_signal(signal.SIGTERM)
        return step(self, frame, aids)

    monkeypatch.setattr(Localiser, "step", interrupt_second_frame)
    assert run_locate(input_directory, output_directory, "--overwrite") == (130 if is_signal else 1)
    assert stored_row_counts == [0, 1]
    assert [row["status"] for row in read_fix_rows(output_directory)] == ["fix"] * (1 + is_signal)
    assert not read_json(output_directory, "summary.json")["is_complete"]
    assert "stopped after" in (output_directory / "report.html").read_text()


def test_geojson_scores_and_report(results_directory):
    geometries = [
        feature["geometry"] for feature in read_json(results_directory, "fixes.geojson")["features"]
    ]
    assert [shape["type"] for shape in geometries] == ["Point"] * 3 + ["LineString"]
    assert compute_geodesic_error_m(*geometries[0]["coordinates"][::-1], POSES["=1+1.png"]) < 0.5
    summary = read_json(results_directory, "summary.json")
    assert (summary["fix_rate"], summary["wrong_fixes"]) == (0.75, 0)
    assert summary["longest_outage_frames"] == 1
    assert summary["median_error_m"] <= summary["p95_error_m"] < 0.5
    report_html = (results_directory / "report.html").read_text()
    assert "Track over the map" in report_html
    assert "data:image/jpeg" in report_html
    assert (results_directory / "map_index.npz").exists()


def test_version_1_keeps_its_columns_and_keys(results_directory):
    for old, new in zip(
        read_fix_rows(V1_FIXTURE_DIRECTORY), read_fix_rows(results_directory), strict=True
    ):
        assert list(new)[: len(old)] == list(old)
        for name in ("file", "status", "stamp_ns", "attempted", "altitude_m"):
            assert new[name] == old[name]
        for name, tolerance in (("latitude_deg", 5e-6), ("heading_deg", 0.5), ("height_m", 0.5)):
            assert float(new[name] or 0) == pytest.approx(float(old[name] or 0), abs=tolerance)
    old, new = (
        read_json(directory, "summary.json")
        for directory in (V1_FIXTURE_DIRECTORY, results_directory)
    )
    assert (old["format"], old["version"]) == (new["format"], 1)
    assert old.keys() <= new.keys()
    old, new = (
        read_json(directory, "fixes.geojson")["features"][0]
        for directory in (V1_FIXTURE_DIRECTORY, results_directory)
    )
    assert old["properties"].keys() <= new["properties"].keys()


def test_disagreement_with_ground_truth_counts_as_wrong_fix(input_directory, tmp_path):
    (tmp_path / "one").mkdir()
    shutil.copy(input_directory / "photos" / "d.png", tmp_path / "one")
    (tmp_path / "gps.csv").write_text(
        "file,lat,lon\nd.png,{},{}".format(*convert_to_degrees(60, -20))
    )
    assert (
        run_locate(
            input_directory, tmp_path, "--truth", tmp_path / "gps.csv", source=tmp_path / "one"
        )
        == 0
    )
    summary = read_json(tmp_path, "summary.json")
    assert summary["median_error_m"] == pytest.approx(20, abs=0.5)
    assert (summary["wrong_fixes"], summary["inside_95"]) == (1, 0)


def test_bag_with_attitude_height_and_gps(input_directory, tmp_path):
    poses = [make_camera_pose(-30 + 2 * i, 0, 70, 20 + i, 6) for i in range(12)]
    base_from_camera = parse_mounting("0.1 0 -0.2 0 1.5708 0.5")
    with open_bag_writer(tmp_path / "bag") as write:
        transform = build_transform_stamped_fields("base_link", "optical", base_from_camera, 0)
        write("/tf_static", build_message("tf2_msgs/msg/TFMessage", {"transforms": [transform]}), 1)
        for i, pose in enumerate(poses):
            frame = render_frame(GROUND, pose, 1 + i / 10)
            quaternion = convert_rotation_to_quaternion(pose[:3, :3] @ base_from_camera[:3, :3].T)
            latitude, longitude = convert_to_degrees(*pose[:2, 3])
            orientation = dict(zip("xyzw", quaternion, strict=True))
            messages = build_frame_messages(frame, "jpeg", False) | {
                "imu": ("sensor_msgs/msg/Imu", "base_link", {"orientation": orientation}),
                "lidar": ("sensor_msgs/msg/Range", "lidar", {"range": 70.4, "max_range": 200}),
                "gps": (
                    "sensor_msgs/msg/NavSatFix",
                    "",
                    {"latitude": latitude, "longitude": longitude},
                ),
            }
            for topic, (message_type, frame_id, fields) in messages.items():
                stamped = {"header": build_header_fields(frame.view.stamp_ns, frame_id)} | fields
                write(f"/drone/{topic}", build_message(message_type, stamped), frame.view.stamp_ns)
    auxiliary_options = (
        "--attitude",
        "/drone/imu",
        "--height",
        "/drone/lidar",
        "--truth",
        "/drone/gps",
    )
    uncertainty_options = "--set", "localiser.relief_m=10", "--set", "localiser.map_error_m=0"
    assert (
        run_locate(
            input_directory,
            tmp_path,
            *auxiliary_options,
            *uncertainty_options,
            source=tmp_path / "bag",
            camera=False,
        )
        == 0
    )
    rows, summary = read_fix_rows(tmp_path), read_json(tmp_path, "summary.json")
    assert [row["status"] for row in rows[:6]] == ["fix", *["tracked"] * 4, "fix"]
    assert (
        max(
            compute_geodesic_error_m(r["latitude_deg"], r["longitude_deg"], p)
            for r, p in zip(rows, poses, strict=True)
        )
        < 0.5
    )
    assert float(rows[0]["uncertainty_m"]) < 4  # it is 17 without the attitude
    assert summary["longest_outage_s"] == pytest.approx(0.5)
    assert summary["median_error_m"] < 0.5


def test_bag_odometry_bridges_a_cloud_and_wrong_gnss_is_reported(input_directory, tmp_path, capsys):
    poses = [make_camera_pose(-30 + 5 * i, 0, 70, 20 + 2 * i) for i in range(8)]
    base_from_camera = parse_mounting("0.1 0 -0.2 0 1.5708 0.5")
    cloud = replace(GROUND, image=np.full_like(GROUND.image, 230))
    with open_bag_writer(tmp_path / "bag") as write:
        for i, pose in enumerate(poses):
            frame = render_frame(GROUND if i < 5 else cloud, pose, 1 + i / 2)
            stamp_ns, odom_from_base = frame.view.stamp_ns, pose @ np.linalg.inv(base_from_camera)
            for topic, *edge in (
                ("/tf_static", "base_link", "optical", base_from_camera),
                ("/tf", "odom", "base_link", odom_from_base),
            ):
                fields = {"transforms": [build_transform_stamped_fields(*edge, stamp_ns)]}
                write(topic, build_message("tf2_msgs/msg/TFMessage", fields), stamp_ns)
            heading_deg = np.degrees(np.arctan2(*odom_from_base[:2, 0]))
            write(
                "/compass", build_message("std_msgs/msg/Float64", {"data": heading_deg}), stamp_ns
            )
            latitude, longitude = convert_to_degrees(pose[0, 3], 90 * (i > 1))
            gnss = "sensor_msgs/msg/NavSatFix", "", {"latitude": latitude, "longitude": longitude}
            messages = build_frame_messages(frame, "jpeg", False) | {"gnss": gnss}
            for topic, (message_type, frame_id, fields) in messages.items():
                stamped = {"header": build_header_fields(stamp_ns, frame_id)} | fields
                write(f"/drone/{topic}", build_message(message_type, stamped), stamp_ns)
    options = "--gnss", "/drone/gnss", "--heading", "/compass"
    assert (
        run_locate(input_directory, tmp_path, *options, source=tmp_path / "bag", camera=False) == 0
    )
    rows = read_fix_rows(tmp_path)
    assert [row["status"] for row in rows] == ["fix"] * 5 + ["tracked"] * 3
    assert (
        compute_geodesic_error_m(rows[-1]["latitude_deg"], rows[-1]["longitude_deg"], poses[-1]) < 1
    )
    assert capsys.readouterr().err.count("#2: the GNSS is 90 m from the map fix") == 1


@pytest.mark.parametrize(
    ("extra_arguments", "expected_message"),
    [
        (["--start", "19.0,47.0"], "outside the map"),
        (["--start=-47.0,-161.0"], "outside the map"),  # the far side of the Earth
        (["--start", "47N 19E"], "decimal degrees"),
        (["--map", "absent.tif"], "absent.tif"),
        (["--camera", ""], "needs the camera's calibration"),
        (["--height", "/lidar"], "is not a bag"),
        (["--wrong-m", "0"], "--wrong-m"),
    ],
)
def test_invalid_arguments_report_their_cause(
    input_directory, tmp_path, capsys, extra_arguments, expected_message
):
    assert run_locate(input_directory, tmp_path / "out", *extra_arguments) != 0
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_locate_preserves_existing_output_files(
    input_directory, results_directory, tmp_path, capsys
):
    assert run_locate(input_directory, results_directory) != 0
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "fixes.csv").write_text("mine")
    assert run_locate(input_directory, tmp_path, "--overwrite") != 0
    assert (tmp_path / "fixes.csv").read_text() == "mine"


@pytest.mark.parametrize(
    "text",
    [
        "file,latitude_deg,longitude_deg\na.jpg,47.5,-19.25\n",
        "\ufeffFlight 3\r\n\r\nLongitude;Latitude;Image\r\n-19,25;47,5;C:\\DCIM\\A.JPG\r\n",
        "SourceFile\tGPSLatitude\tGPSLongitude\tnote\n./a.jpg\t47.5\t-19.25\t\n",
        "time_s,lat,lon\n1.0,47.0,-19.0\n3.0,48.0,-19.5\n",
    ],
)
def test_ground_truth_table_dialects_are_parsed(tmp_path, text):
    (tmp_path / "gps.csv").write_bytes(text.encode())
    rows = [FixRow("a.jpg", stamp_ns=2 * 10**9), FixRow("b.jpg", stamp_ns=9 * 10**9)]
    positions = read_gnss_table(tmp_path / "gps.csv").get_positions_deg(rows)
    assert positions[0].tolist() == [47.5, -19.25]
    assert np.isnan(positions[1]).all()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a.jpg,47.5,19\n", "needs a header"),
        ("file,lat,lon\na.jpg,147.5,19\n", "line 2"),
        ("file,lat,lon,height\na.jpg,,19,40\n", "line 2"),
        ("file,lat,lon\na.jpg,47,19\na.jpg,48,19\n", "given twice"),
    ],
)
def test_invalid_ground_truth_tables_are_rejected(tmp_path, text, expected_message):
    (tmp_path / "gps.csv").write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        read_gnss_table(tmp_path / "gps.csv")
