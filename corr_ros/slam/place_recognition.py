"""Place recognition by locality-sensitive hashing of ORB descriptors, with no vocabulary.

Each of four tables files a descriptor under 16 of its bits. An entry holds 40 other bits as a
signature, and votes for its keyframe only if that is close to the query's (Hamming embedding,
Jegou et al., ECCV 2008).
"""

import zlib

import numpy as np

from corr_ros.core import simd
from corr_ros.core.images import downscale_image
from corr_ros.core.jit import compile_borrowing_kernel
from corr_ros.features.brief import get_pattern_offsets
from corr_ros.features.orb import OrbConfig, OrbDetector
from corr_ros.geometry.arrays import Array, Bytes, Floats

DESCRIPTOR_BYTES = 32

_DETECTOR = OrbDetector(OrbConfig(count=500, levels=5, level_scale=1.3, threshold=5))
_MAX_SIDE_PX = 480
_TABLE_COUNT, _KEY_BITS, _SIGNATURE_BITS = 4, 16, 40
_SIGNATURE_MASK = (1 << _SIGNATURE_BITS) - 1
_MAX_SIGNATURE_DISTANCE = 8
_WEIGHTS = np.exp(-np.square(np.arange(_MAX_SIGNATURE_DISTANCE + 1) / 4))  # by that distance
# A bucket is a linked list of chunks. They grow, because each one costs a query a cache miss.
_PREVIOUS, _STOP, _LENGTH, _HEADER_LENGTH = 0, 1, 2, 3  # offsets in a chunk; entries follow
_MIN_CHUNK_LENGTH, _MAX_CHUNK_LENGTH = 16, 512
_BIT_ORDER = (np.arange(_TABLE_COUNT * 64) * 89 % 256).reshape(_TABLE_COUNT, 64)


def get_descriptor_version() -> str:
    """Return a hash of the ORB pattern. Only descriptors of one version can be compared."""
    return f"{zlib.crc32(get_pattern_offsets().tobytes()):08x}"


def compute_descriptors(image: Bytes) -> Bytes:
    """Return the (N, 32) descriptors by which `image` is indexed or queried."""
    return np.asarray(_DETECTOR(downscale_image(image, _MAX_SIDE_PX)).descriptors, np.uint8)


class PlaceIndex:
    """An inverted index from descriptors to keyframes, of about 22 kB per keyframe."""

    def __init__(self) -> None:
        self._keyframe_ids: list[int] = []
        self._heads = np.zeros(_TABLE_COUNT << _KEY_BITS, np.int64)  # each bucket's newest chunk
        self._entries = np.zeros(_HEADER_LENGTH, np.int64)  # an empty chunk ends every list
        self._used_length = _HEADER_LENGTH

    def __len__(self) -> int:
        return len(self._keyframe_ids)

    def add_keyframe(self, keyframe_id: int, descriptors: Bytes) -> None:
        """Index the (N, 32) `descriptors` of a keyframe."""
        buckets, signatures = _hash_descriptors(descriptors)
        max_length = self._used_length + _MAX_CHUNK_LENGTH * len(buckets)
        if max_length > len(self._entries):
            self._entries.resize(max_length + max_length // 8, refcheck=False)
        entries = signatures | len(self) << _SIGNATURE_BITS
        self._used_length = _insert_entries(
            self._heads, self._entries, self._used_length, buckets, entries
        )
        self._keyframe_ids.append(keyframe_id)

    def find_candidates(self, descriptors: Bytes) -> tuple[Array, Floats]:
        """Return the IDs of the keyframes that get votes, best first, and their scores."""
        scores, weights = np.zeros((2, len(self)))
        matched = np.empty(len(self), np.int64)
        _add_votes(
            self._heads, self._entries, *_hash_descriptors(descriptors), scores, matched, weights
        )
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)]
        return np.array(self._keyframe_ids, np.int64)[order], scores[order]


def _hash_descriptors(descriptors: Bytes) -> tuple[Array, Array]:
    """Return the buckets and the signatures of `descriptors`, each (4 N,): four per descriptor."""
    bits = np.unpackbits(descriptors, axis=1).take(_BIT_ORDER, axis=1)
    words = np.packbits(bits, axis=2).view("<i8")[:, :, 0]
    keys = words >> _SIGNATURE_BITS & (1 << _KEY_BITS) - 1
    return (keys + (np.arange(_TABLE_COUNT) << _KEY_BITS)).ravel(), words.ravel() & _SIGNATURE_MASK


@compile_borrowing_kernel
def _insert_entries(
    heads: Array, entries: Array, used_length: int, buckets: Array, values: Array
) -> int:
    """Append `values` to their `buckets`, and return the new `used_length` of `entries`."""
    for i in range(len(buckets)):
        start = heads[buckets[i]]
        if entries[start + _STOP] == start + entries[start + _LENGTH]:
            length = min(
                max(3 * entries[start + _LENGTH] // 2, _MIN_CHUNK_LENGTH), _MAX_CHUNK_LENGTH
            )
            entries[used_length + _PREVIOUS], entries[used_length + _LENGTH] = start, length
            start = heads[buckets[i]] = used_length
            entries[start + _STOP], used_length = start + _HEADER_LENGTH, used_length + length
        entries[entries[start + _STOP]] = values[i]
        entries[start + _STOP] += 1
    return used_length


@compile_borrowing_kernel
def _add_votes(
    heads: Array,
    entries: Array,
    buckets: Array,
    signatures: Array,
    scores: Floats,
    matched: Array,
    weights: Floats,
) -> None:
    """Add to `scores` one vote per descriptor and keyframe. The last two arrays are scratch.

    A descriptor that matches many keyframes is not distinctive, so its votes count less.
    """
    for descriptor in range(len(buckets) // _TABLE_COUNT):
        match_count, total_weight = 0, 0.1
        for i in range(_TABLE_COUNT * descriptor, _TABLE_COUNT * (descriptor + 1)):
            start = heads[buckets[i]]
            while start:
                for offset in range(start + _HEADER_LENGTH, entries[start + _STOP]):
                    distance = simd.count_bits((entries[offset] ^ signatures[i]) & _SIGNATURE_MASK)
                    if distance <= _MAX_SIGNATURE_DISTANCE:
                        keyframe = entries[offset] >> _SIGNATURE_BITS
                        if weights[keyframe] == 0:
                            matched[match_count] = keyframe
                            match_count += 1
                        gain = max(_WEIGHTS[distance] - weights[keyframe], 0.0)
                        weights[keyframe] += gain
                        total_weight += gain
                start = entries[start + _PREVIOUS]
        normaliser = 1 / np.sqrt(total_weight)
        for i in range(match_count):
            scores[matched[i]] += normaliser * weights[matched[i]]
            weights[matched[i]] = 0.0
