"""The structural search over positions, headings and heights."""

from dataclasses import replace

import numpy as np
import pytest
from map_scenes import CAMERA, build_config, create_textured_ground, make_camera_pose, render_frame

from corr_ros.benchmarks.rendered_flights import open_localiser
from corr_ros.core.measurements import AuxiliaryMeasurements
from corr_ros.localisation import exhaustive_search
from corr_ros.localisation.heading_correlation import TEMPLATE_PX, HeadingTemplates
from corr_ros.localisation.search_strategy import UNBOUNDED_REGION
from corr_ros.localisation.verification import LocalisationQuery

GROUND = create_textured_ground()


@pytest.mark.parametrize(("shape", "last_heading_rad"), [((30, 70), 1.0), ((190, 300), 6.3)])
def test_correlation_equals_direct_sums(shape, last_heading_rad):
    rng, image = np.random.default_rng(0), render_frame(GROUND, make_camera_pose(0, 0)).image
    templates = HeadingTemplates(image, CAMERA, (0.0, last_heading_rad), None)
    field = rng.standard_normal((2, *np.add(shape, TEMPLATE_PX)), np.float32)
    scores, indices = templates.correlate_field(field)
    allowed_fields = templates._fields[
        : None if last_heading_rad > 6 else templates.transform_count
    ]
    for y, x in [(0, 0), np.subtract(shape, 1), *rng.integers(shape, size=(20, 2))]:
        window = field[:, y : y + TEMPLATE_PX, x : x + TEMPLATE_PX]
        expected = np.tensordot(allowed_fields, window, 3)
        assert scores[y, x] == pytest.approx(max(expected.max(), 0), abs=1e-3)
        assert expected.max() < 0 or indices[y, x] == expected.argmax()


def test_wide_search_continues_below_first_stage(monkeypatch):
    monkeypatch.setattr(exhaustive_search, "_FIRST_STAGE_WORK", 1_000_000)
    monkeypatch.setattr(exhaustive_search, "_MAX_AREA_SIDE_PX", 70)
    pose = make_camera_pose(70, -45, 70, 200, 6)
    image = render_frame(replace(GROUND, image=255 - GROUND.image), pose).image
    query = LocalisationQuery(image, CAMERA, AuxiliaryMeasurements())
    with open_localiser(GROUND, build_config()) as localiser:
        assert not localiser.matcher.search_region(query, UNBOUNDED_REGION)
        fix = localiser.matcher.search_region(query, UNBOUNDED_REGION, is_wide=True)
    assert fix.pose_estimate.pose[:3, 3] == pytest.approx(pose[:3, 3], abs=0.5)
