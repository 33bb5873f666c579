"""Homography from two images: IHN inference, direct alignment, then verification."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from corr_ros.alignment.ihn.inference import EncodedImage, to_image_homography
from corr_ros.alignment.ihn.search import SeedProvider, search_homography, search_within_budget
from corr_ros.alignment.ihn.structural_search import refine_by_structure
from corr_ros.alignment.ihn.verification import HomographyCandidate, refine_candidate
from corr_ros.alignment.image_pyramid import MIN_SIDE_PX, SQUARE_SIZE
from corr_ros.alignment.static_overlay import detect_static_overlay
from corr_ros.core.config import Config, declare_setting
from corr_ros.core.device import Device, resolve_device
from corr_ros.core.types import Failure, Frame, Homography
from corr_ros.errors import InputError
from corr_ros.geometry.arrays import Bytes, Floats
from corr_ros.geometry.warps import compute_resize_homography

MAX_ASPECT_RATIO = 16
_MASK_SIZE = (64, 64)
_MAX_EXTRAPOLATION_RATIO = 10
_BLANK_IMAGE_STD = 0.5  # grey levels


class IhnConfig(Config):
    weights: str = declare_setting(
        "", "Shipped name or path of the weights; empty for the method's default."
    )
    min_confidence: float = declare_setting(
        0.9, "Minimum confidence of a homography.", low=0.0, high=1.0
    )
    passes: int = declare_setting(
        4, "Maximum inference passes per initial estimate; easy pairs take one.", low=1, high=32
    )
    stream_budget: bool = declare_setting(
        True, "After a stream's first pair, limit each pair to two inference passes."
    )
    align: bool = declare_setting(True, "Refine the network's prediction by direct alignment.")
    align_pixels: int = declare_setting(
        160_000, "Images are halved to at most this many pixels for the alignment.", low=10_000
    )


class IhnEstimator:
    """Estimate the homography between two frames with IHN. Not thread-safe.

    The confidence, from 0 to 1, scores whether the overlap is aligned to about 2% of the image
    size. The last frame is cached, so a stream encodes each frame once, and the last motion
    predicts the next.
    """

    def __init__(self, config: IhnConfig, method: str = "ihn", device: Device = "auto") -> None:
        from corr_ros.models.ihn.factory import load_ihn
        from corr_ros.models.ihn.runner import IhnRunner

        self._config = config
        self._runner = IhnRunner(load_ihn(config.weights or method), resolve_device(device))
        self._previous_frame: tuple[Frame, EncodedImage] | None = None
        self._last_result: Homography | None = None

    def __call__(
        self,
        frame_a: Frame,
        frame_b: Frame,
        initial: ArrayLike | None = None,
        seed: SeedProvider | None = None,
    ) -> Homography | Failure:
        """Estimate b_from_a, optionally from the (3, 3) estimate `initial`.

        `seed` returns another initial estimate. It is called only if the confidence is still low.
        """
        initial_homography = None if initial is None else _validate_initial_homography(initial)
        stamp_ns = frame_b.view.stamp_ns
        for name, frame in (("a", frame_a), ("b", frame_b)):
            if error_message := _find_shape_error(frame):
                return Failure(f"no homography: image {name} {error_message}", stamp_ns)
        is_stream = self._previous_frame is not None and self._previous_frame[0] is frame_a
        a, b = self._get_encoded_image(frame_a), self._get_encoded_image(frame_b)
        self._previous_frame, previous, self._last_result = (frame_b, b), self._last_result, None
        a.overlay = detect_static_overlay(a.images[-1], b.images[-1]) if a.size == b.size else None
        for name, image in (("a", a), ("b", b)):
            if image.square.std() * 255 < _BLANK_IMAGE_STD:
                return Failure(f"no homography: image {name} is blank", stamp_ns)
        if is_stream and initial_homography is None and self._config.stream_budget:
            predicted = None if previous is None else _extrapolate_motion(previous, stamp_ns)
            best = search_within_budget(a, b, predicted, seed, self._config.align)
        else:
            best = search_homography(
                a, b, initial_homography, seed, self._config.passes, self._config.align
            )
        if best is None or best.confidence < self._config.min_confidence:
            return Failure(f"no homography: {self._describe_rejection(best)}", stamp_ns)
        if best.structural_logit is not None and not best.is_aligned:
            b_from_a = refine_by_structure(best, self._config.align_pixels)
        elif self._config.align:
            b_from_a = refine_candidate(best, self._config.align_pixels)
        else:
            b_from_a = to_image_homography(best.a, b, best.inference.b_from_a)
        b_from_a, mask = b_from_a / (b_from_a[2, 2] or 1.0), _compute_inlier_mask(best, a)
        self._last_result = Homography(
            frame_a.view, frame_b.view, b_from_a, np.zeros(0, bool), best.confidence, mask
        )
        return self._last_result

    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs before the first real frame."""
        noise = np.random.default_rng(0).integers(256, size=(2, 128, 128), dtype=np.uint8)
        for _ in range(3):
            self(Frame.of(noise[0]), Frame.of(noise[1]), np.eye(3))
        self._previous_frame = None

    def _get_encoded_image(self, frame: Frame) -> EncodedImage:
        if self._previous_frame is not None and self._previous_frame[0] is frame:
            return self._previous_frame[1]
        return EncodedImage(frame.image, self._runner)

    def _describe_rejection(self, best: HomographyCandidate | None) -> str:
        if best is not None and best.is_ambiguous:
            return (
                "several shifts fit equally well, as on a repeating pattern; an initial estimate "
                "may resolve this"
            )
        confidence = best.confidence if best else 0.0
        return (
            f"the images do not seem to show the same plane (confidence {confidence:.2f}, "
            f"{self._config.min_confidence:g} needed)"
        )


def _extrapolate_motion(previous: Homography, stamp_ns: int) -> Floats | None:
    """Continue the motion of `previous` at constant velocity, from its view b to `stamp_ns`."""
    interval_ns = previous.view_b.stamp_ns - previous.view_a.stamp_ns
    ratio = (stamp_ns - previous.view_b.stamp_ns) / interval_ns if interval_ns else 1.0
    if not 0 < ratio <= _MAX_EXTRAPOLATION_RATIO or previous.view_a.size != previous.view_b.size:
        return None
    step = previous.b_from_a / np.cbrt(np.linalg.det(previous.b_from_a))
    fractional_step = np.eye(3) + ratio % 1 * (step - np.eye(3))
    return np.asarray(np.linalg.matrix_power(step, int(ratio)) @ fractional_step)


def _compute_inlier_mask(best: HomographyCandidate, a: EncodedImage) -> Bytes:
    """Return the network's mask if it has one, else the tile weights of the direct alignment."""
    weights = best.alignment.weights if best.inference.mask is None else best.inference.mask
    window_from_mask = best.a.square_from_image @ np.linalg.inv(a.square_from_image)
    window_from_mask = window_from_mask @ compute_resize_homography(_MASK_SIZE, SQUARE_SIZE)
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    mask = cv2.warpAffine(
        cv2.resize(weights, SQUARE_SIZE), window_from_mask[:2], _MASK_SIZE, None, flags
    )
    return np.asarray(mask * 255 + 0.5, np.uint8)


def _validate_initial_homography(initial: ArrayLike) -> Floats:
    try:
        matrix = np.array(initial, np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"the initial estimate must be a 3x3 matrix, got {initial!r:.60}"
        ) from None
    if matrix.shape != (3, 3):
        raise InputError(f"the initial estimate must be a 3x3 matrix, got shape {matrix.shape}")
    if not np.isfinite(matrix).all() or np.linalg.matrix_rank(matrix) < 3:
        raise InputError("the initial estimate must be finite and invertible")
    return matrix


def _find_shape_error(frame: Frame) -> str:
    height, width = frame.image.shape
    if min(width, height) < MIN_SIDE_PX:
        return f"is {width}x{height}, and each side needs {MIN_SIDE_PX} pixels"
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        return (
            f"is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )
    return ""
