import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest

import corr_ros
from corr_ros.alignment.ihn.estimator import IhnConfig, IhnEstimator
from corr_ros.alignment.ihn.inference import EncodedImage, run_inference
from corr_ros.benchmarks import ihn_datasets
from corr_ros.benchmarks.ihn_network import run_network_only
from corr_ros.benchmarks.patches import SIZE, generate_warped_patches
from corr_ros.core.images import get_image_size
from corr_ros.core.types import Failure, Frame
from corr_ros.geometry.warps import apply_homography, compute_resize_homography, get_image_corners
from corr_ros.metrics.homography import compute_corner_error_px
from corr_ros.models.ihn.factory import load_ihn
from corr_ros.models.ihn.runner import IhnRunner
from corr_ros.models.weights import SHIPPED_DIRECTORY, list_shipped_names, read_weights

SLIM_V1 = str(Path(__file__).parents[1] / "fixtures/weights_v1/ihn-slim-2.safetensors")


@pytest.fixture
def estimator(device):
    return IhnEstimator(IhnConfig(), "ihn", device)


def compute_error_px(result, ground_truth, size=SIZE):
    assert result, result.reason
    return compute_corner_error_px(result.b_from_a, ground_truth, size)


def make_frames(*images):
    return [Frame.of(image) for image in images]


def make_patch_pairs(photos, **options):
    return list(generate_warped_patches([(photo, photo) for photo in photos], **options))


def rotate_image(image, angle_deg, scale_factor=1.0):
    centre = [(side_length_px - 1) / 2 for side_length_px in get_image_size(image)]
    b_from_a = np.vstack([cv2.getRotationMatrix2D(centre, angle_deg, scale_factor), [0, 0, 1]])
    return cv2.warpPerspective(image, b_from_a, get_image_size(image)), b_from_a


def test_patches_align_to_hundredths_of_a_pixel(estimator, photos):
    for a, b, ground_truth in make_patch_pairs(photos):
        result = estimator(*make_frames(a, b), seed=pytest.fail)
        assert compute_error_px(result, ground_truth) < 0.03
        assert result.confidence > 0.9


@pytest.mark.parametrize("name", ["ihn", "ihn-mov", "ihn-paper-1", "ihn-paper-2", SLIM_V1])
def test_every_shipped_network_is_accurate_without_refinement(name, photos, device):
    runner = IhnRunner(load_ihn(name), device)
    errors = [
        compute_corner_error_px(
            run_inference(EncodedImage(a, runner), EncodedImage(b, runner)).b_from_a,
            ground_truth,
            SIZE,
        )
        for a, b, ground_truth in make_patch_pairs(photos)
    ]
    assert np.median(errors) < (10 if name == SLIM_V1 else 1.2)  # no motion at all scores 24
    provenance = read_weights(name, "ihn").provenance
    assert "CC BY" in provenance.credits and provenance.commands[-1].startswith("corr-ros train")


def test_shipped_weights_stay_small():
    names = [name for name in list_shipped_names() if name.startswith("ihn")]
    assert sum((SHIPPED_DIRECTORY / f"{name}.safetensors").stat().st_size for name in names) < 11e6


@pytest.mark.parametrize("symmetry_index", range(1, 8))
def test_mirrored_inference_is_mapped_back(photos, symmetry_index):
    runner = IhnRunner(load_ihn("ihn"), "cpu")
    a, b, ground_truth = make_patch_pairs(photos)[1]
    assert (
        compute_error_px(
            run_inference(
                EncodedImage(a, runner), EncodedImage(b, runner), symmetry=symmetry_index
            ),
            ground_truth,
        )
        < 1.5
    )


@pytest.mark.parametrize("size", [(64, 48), (333, 517), (1241, 376), (1920, 1080)])
def test_homography_is_in_original_pixels_at_any_size(estimator, photos, size):
    side_length_px = max(size)
    a = cv2.resize(photos[0], (side_length_px, side_length_px), interpolation=cv2.INTER_AREA)[
        : size[1], : size[0]
    ]
    b, ground_truth = rotate_image(a, 4, 1.08)
    assert compute_error_px(estimator(*make_frames(a, b)), ground_truth, size) < max(
        0.3, side_length_px / 3000
    )


def test_the_images_may_differ_in_size(estimator, photos):
    b, ground_truth = rotate_image(photos[0], 5, 1.1)
    b = cv2.resize(b, (301, 200), interpolation=cv2.INTER_AREA)
    ground_truth = compute_resize_homography((512, 512), (301, 200)) @ ground_truth
    assert compute_error_px(estimator(*make_frames(photos[0], b)), ground_truth, (512, 512)) < 0.2


def test_initial_estimate_or_seed_extends_the_capture_range(estimator, photos):
    b, ground_truth = rotate_image(photos[0], 100, 0.8)
    initial_estimate = rotate_image(photos[0], 105, 0.85)[1]
    pair = make_frames(photos[0], b)
    assert isinstance(estimator(*pair, seed=lambda: None), Failure)
    assert (
        compute_error_px(
            estimator(*pair, -3 * initial_estimate, pytest.fail), ground_truth, (512, 512)
        )
        < 0.2
    )
    assert (
        compute_error_px(estimator(*pair, seed=lambda: initial_estimate), ground_truth, (512, 512))
        < 0.2
    )


def test_small_crop_is_located_from_an_initial_estimate(estimator, photos):
    a = np.block([photos[:2], photos[2:4]])
    result = estimator(
        *make_frames(a, a[600:760, 100:300]), [[1, 0, -110], [0, 1, -590], [0, 0, 1]]
    )
    corners = get_image_corners((200, 160))
    assert apply_homography(result.b_from_a, np.add(corners, [100, 600])) == pytest.approx(
        corners, abs=0.1
    )
    assert result.inlier_mask[42, 12] > 128 > result.inlier_mask[10, 50]


def test_wrong_initial_estimate_is_discarded(estimator, photos):
    a, b, ground_truth = make_patch_pairs(photos)[0]
    for initial_estimate in (
        rotate_image(a, 170)[1],
        np.diag([-1, 1, 1]),
        [[1, 0, 1e6], [0, 1, 0], [0, 0, 1]],
    ):
        assert (
            compute_error_px(estimator(*make_frames(a, b), initial_estimate), ground_truth) < 0.03
        )


def test_matches_seed_the_top_level_function(photos):
    b, ground_truth = rotate_image(photos[0], 70)
    assert (
        compute_error_px(corr_ros.homography(photos[0], b, method="ihn"), ground_truth, (512, 512))
        < 0.2
    )


def test_inverted_contrast_is_aligned(estimator, photos):
    for a, b, ground_truth in make_patch_pairs(photos[:3]):
        assert compute_error_px(estimator(*make_frames(255 - a, b)), ground_truth) < 0.1


def test_the_mask_finds_a_moving_object(photos, device):
    a = photos[0][:256, :256].copy()
    b, ground_truth = rotate_image(a, 5, 1.05)
    a[40:140, 60:160] = b[55:155, 80:180] = photos[1][:100, :100]
    result = IhnEstimator(IhnConfig(), "ihn-mov", device)(*make_frames(a, b))
    mask = cv2.resize(result.inlier_mask, (256, 256))
    assert compute_error_px(result, ground_truth, (256, 256)) < 0.1
    assert mask[55:125, 75:145].mean() < 80 and mask[185:230, 40:220].mean() > 180


def test_a_stream_encodes_each_frame_once(estimator, photos, monkeypatch):
    encoded, encode = [], IhnRunner.encode
    monkeypatch.setattr(
        IhnRunner, "encode", lambda *arguments: encoded.append(1) or encode(*arguments)
    )
    stream = make_frames(*(photos[0][:240, 9 * i : 9 * i + 320] for i in range(6)))
    for a, b in pairwise(stream):
        assert estimator(a, b).b_from_a[0, 2] == pytest.approx(-9, abs=0.05)
    assert len(encoded) == len(stream)


def test_a_stream_predicts_its_motion_over_dropped_frames(estimator, photos):
    panorama = np.hstack(photos[:2])[:240]
    stream = [Frame.of(panorama[:, 40 * i : 40 * i + 320], stamp_ns=i) for i in (0, 1, 5, 9)]
    shifts_px = [estimator(a, b, seed=pytest.fail).b_from_a[0, 2] for a, b in pairwise(stream)]
    assert shifts_px == pytest.approx([-40, -160, -160], abs=0.2)


def test_a_stream_runs_the_network_twice_at_most(estimator, photos, monkeypatch):
    stream, runs, estimate = make_frames(*photos), [], IhnRunner.estimate
    estimator(*stream[:2])
    monkeypatch.setattr(
        IhnRunner, "estimate", lambda *arguments: runs.append(1) or estimate(*arguments)
    )
    for a, b in pairwise(stream[1:]):
        runs.clear()
        assert not estimator(a, b, seed=lambda: np.eye(3))
        assert 1 <= len(runs) <= 2


def test_a_stream_recovers_from_a_seed(estimator, photos):
    rotated, ground_truth = rotate_image(photos[0], 100)
    stream = make_frames(photos[0], photos[0], rotated)
    estimator(*stream[:2])
    result = estimator(*stream[1:], seed=lambda: rotate_image(photos[0], 103)[1])
    assert compute_error_px(result, ground_truth, (512, 512)) < 0.2


@pytest.mark.parametrize("overlay", ["circle", "bars", "body"])
def test_regions_fixed_to_the_camera_are_not_aligned(estimator, photos, overlay):
    y, x = np.indices((360, 440))
    is_covered = {"circle": np.hypot(x - 220, y - 180) > 190, "bars": abs(y - 180) > 130}
    is_covered = is_covered.get(overlay, y > 270)
    paint = photos[5][:360, :440] if overlay == "body" else np.uint8(12)

    def capture_frame(photo, left=0):
        return Frame.of(np.where(is_covered, paint, photo[:360, left : left + 440]))

    for a, b in pairwise(photos[:3]):
        assert not estimator(capture_frame(a), capture_frame(b))
    for shift_px in (0, 3, 50):
        result = estimator(capture_frame(photos[0]), capture_frame(photos[0], shift_px))
        assert compute_error_px(result, np.eye(3) - shift_px * np.eye(3, k=2), (440, 360)) < 0.5


def test_unrelated_images_are_rejected(estimator, photos):
    for (a, *_), (_, b, _) in pairwise(make_patch_pairs(photos)):
        assert "same plane" in estimator(*make_frames(a, b)).reason


def test_ambiguous_patterns_are_rejected(estimator, photos):
    y, x = np.indices((240, 360))
    noise = np.random.default_rng(0).normal(0, 2, (2, 240, 320))
    checkerboard, stripes, edge = (
        150 * ((x // 16 + y // 16) % 2),
        photos[0][5][y] * 0.8,
        100 * (y > 99),
    )
    for pattern in (checkerboard, stripes, edge):
        a, b = (pattern[:, x : x + 320] + 20 + n for x, n in zip((0, 37), noise, strict=True))
        assert not estimator(*make_frames(a.astype(np.uint8), b.astype(np.uint8)))


def test_initial_estimate_disambiguates_a_repeating_pattern(estimator):
    y, x = np.indices((240, 360))
    checkerboard = cv2.blur((150 * ((x // 16 + y // 16) % 2)).astype(np.uint8), (3, 3))
    result = estimator(
        *make_frames(checkerboard[:, :320], checkerboard[:, 37:357]),
        [[1, 0, -35], [0, 1, 1], [0, 0, 1]],
    )
    assert result.b_from_a[0, 2] == pytest.approx(-37, abs=0.1)


@pytest.mark.parametrize(
    ("shape", "reason"), [((240, 320), "b is blank"), ((1, 1), "1x1"), ((32, 900), "at most 16")]
)
def test_blank_tiny_and_narrow_images_fail_with_a_reason(estimator, photos, shape, reason):
    failure = estimator(Frame.of(photos[0]), Frame.of(np.full(shape, 7, np.uint8), stamp_ns=5))
    assert reason in failure.reason and failure.stamp_ns == 5


@pytest.mark.parametrize(
    "initial_estimate", [np.eye(2), np.zeros((3, 3)), np.full((3, 3), np.nan), "eye"]
)
def test_malformed_initial_estimate_raises(estimator, photos, initial_estimate):
    with pytest.raises(ValueError, match="initial estimate must be"):
        estimator(*make_frames(photos[0], photos[0]), initial_estimate)


def test_weights_load_by_path_and_the_papers_aggregator_is_checked_too(photos):
    estimator = IhnEstimator(IhnConfig(weights=SLIM_V1), device="cpu")
    a, b, ground_truth = make_patch_pairs(photos)[1]
    assert compute_error_px(estimator(*make_frames(a, b)), ground_truth) < 0.03
    assert not estimator(*make_frames(a, photos[0]))


def test_the_settings_import_without_torch():
    code = "import sys, corr_ros.alignment.ihn.estimator; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=SHIPPED_DIRECTORY.parents[2]).returncode
        == 0
    )


def test_real_photos(data, estimator):
    for name, limit_px in ((ihn_datasets.PHOTOS, 0.02), (ihn_datasets.DISTURBED, 0.2)):
        pairs = ihn_datasets.load_patch_set(data, name)[:15]
        assert (
            np.median([compute_error_px(estimator(*make_frames(a, b)), h) for a, b, h in pairs])
            < limit_px
        )


def test_second_encoding_improves_the_prediction(data):
    network, pairs = load_ihn("ihn"), ihn_datasets.load_patch_set(data, ihn_datasets.PHOTOS)[:20]
    errors = [
        [compute_corner_error_px(h, p.b_from_a, SIZE) for h in run_network_only(network, p.a, p.b)]
        for p in pairs
    ]
    single_pass_px, refined_px = np.median(errors, 0)[[-3, -1]]
    assert refined_px < min(0.4 * single_pass_px, 0.15)
