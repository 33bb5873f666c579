"""The paper's four variants: one or two scales, each with or without the mask.

There are three departures: cells are located at their true centres, no gradient passes from one
iteration to the next, and the second scale's homography is composed with the first, as in the
paper's text (its code adds the corner displacements).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from corr_ros.errors import SettingError
from corr_ros.models import planar
from corr_ros.models.ihn.base import Encoding, Ihn, IhnPrediction
from corr_ros.models.ihn.config import INPUT_SIZE_PX, IhnNetworkConfig


class PaperIhn(Ihn):
    def __init__(self, config: IhnNetworkConfig) -> None:
        super().__init__(config)
        if config.width % 16 or config.fine_width % 16:
            raise SettingError(
                "the paper's aggregator needs widths that are multiples of 16, got "
                f"width={config.width} and fine_width={config.fine_width}"
            )
        grid_size = INPUT_SIZE_PX // (4 * config.stem_stride)
        self.encoder = _Encoder(config)
        self.pyramid = _CorrelationPyramid(config.sharpness)
        self.coarse = _Aggregator(grid_size, config.radius, config.width, config.mask)
        self.fine = None
        if config.scales == 2:
            self.fine = _Aggregator(
                2 * grid_size, config.fine_radius, config.fine_width, config.mask
            )

    def encode(self, images: Tensor) -> Encoding:
        early = self.encoder.early(_centre_intensities(images))
        coarse = self.encoder.coarse_head(self.encoder.late(early))
        return [coarse] if self.fine is None else [coarse, self.encoder.fine_head(early), images]

    def get_features(self, encoding: Encoding) -> Encoding:
        return encoding[:2]

    def estimate(
        self,
        a: Encoding,
        b: Encoding,
        is_quick: bool = False,
        initial_corners: Tensor | None = None,
    ) -> IhnPrediction:
        """Predict from the encodings `a` and `b`.

        For teacher forcing, `initial_corners` (iterations + 1, B, 4, 2) replace the network's own
        corners before each iteration of the first scale, and then before the second scale.
        """
        volumes = self.pyramid(a[0], b[0])
        corners, mask = self.coarse.iterate_updates(
            volumes, self.corners, self.config.iterations, initial_corners
        )
        if self.fine is not None and not is_quick:
            first = corners[-1].detach() if initial_corners is None else initial_corners[-1]
            b_from_warped = planar.compute_homography_from_corners(first, INPUT_SIZE_PX)
            pixels = planar.project_points(
                b_from_warped, planar.make_cell_centres(INPUT_SIZE_PX, a[0].device)
            )
            early = self.encoder.early(planar.sample_images(_centre_intensities(b[2]), pixels))
            volumes = self.pyramid(*self._project_fine_features(a[1], early))
            fine_corners, mask = self.fine.iterate_updates(
                volumes, self.corners, self.config.fine_iterations, None
            )
            corners += [planar.project_points(b_from_warped, quad) for quad in fine_corners]
        return IhnPrediction(corners, mask=mask)

    def _project_fine_features(self, a: Tensor, early_b: Tensor) -> tuple[Tensor, Tensor]:
        """Return two maps with the dot products of `a` and the fine features of `early_b`.

        Those features are a linear projection. Applying its transpose to `a` instead makes the
        products four times shorter, unless the features are normalised.
        """
        head = self.encoder.fine_head
        if self.config.sharpness:
            return a, head(early_b)
        assert head.bias is not None
        projection = torch.cat([head.weight, head.bias.view(-1, 1, 1, 1)], 1)
        homogeneous_b = torch.cat([early_b, torch.ones_like(early_b[:, :1])], 1)
        return functional.conv2d(a, projection.transpose(0, 1)), homogeneous_b

    def compile_blocks(self) -> None:
        for block in (self.encoder.early, self.encoder.late, self.pyramid, self.coarse, self.fine):
            if block is not None:
                block.compile(dynamic=False)


class _CorrelationPyramid(nn.Module):
    def __init__(self, sharpness: float) -> None:
        super().__init__()
        self.sharpness = sharpness

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the volume of two (B, C, S, S) maps, and the same pooled by 2 over b's cells."""
        if self.sharpness:
            a, b = (functional.normalize(x.float(), dim=1, eps=1e-6) for x in (a, b))
            volume = planar.correlate_features(a * self.sharpness, b)
            volume = 8 * volume.flatten(2).softmax(2).view_as(volume)
        else:
            volume = planar.correlate_features(a, b, a.dtype).relu()
        return volume, functional.avg_pool2d(volume, 2)


def _centre_intensities(images: Tensor) -> Tensor:
    return torch.where(images < 0, 0, 2 * images - 1).expand(-1, 3, -1, -1)


def _build_normalised_convolution(
    input_channels: int, output_channels: int, size: int, stride: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, output_channels, size, stride, size // 2)
    return nn.Sequential(convolution, nn.GroupNorm(output_channels, output_channels, affine=False))


class _Residual(nn.Module):
    def __init__(self, input_channels: int, width: int) -> None:
        super().__init__()
        self.shortcut = _build_normalised_convolution(input_channels, width, 1)
        self.body = nn.Sequential(
            _build_normalised_convolution(input_channels, width, 3),
            nn.ReLU(),
            _build_normalised_convolution(width, width, 3),
            nn.ReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.shortcut(x) + self.body(x))


class _Encoder(nn.Module):
    def __init__(self, config: IhnNetworkConfig) -> None:
        super().__init__()
        stem, early, late = config.stem_width, config.early_width, config.late_width
        self.early = nn.Sequential(
            _build_normalised_convolution(3, stem, 7, config.stem_stride),
            nn.ReLU(),
            nn.MaxPool2d(2),
            _Residual(stem, early),
            _Residual(early, early),
        )
        self.late = nn.Sequential(nn.MaxPool2d(2), _Residual(early, late), _Residual(late, late))
        self.fine_head = nn.Conv2d(early, config.feature_width, 1)
        self.coarse_head = nn.Conv2d(late, config.feature_width, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def _build_block(input_channels: int, width: int) -> nn.Sequential:
    convolution = nn.Conv2d(input_channels, width, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(width // 8, width), nn.ReLU())


class _Aggregator(nn.Module):
    """The global motion aggregator, and the iteration around it."""

    cells: Tensor
    offsets: Tensor

    def __init__(self, grid_size: int, radius: int, width: int, has_mask: bool) -> None:
        super().__init__()
        self.grid_size = grid_size
        self.register_buffer("cells", planar.make_cell_centres(grid_size), persistent=False)
        self.register_buffer("offsets", planar.make_window_offsets(radius), persistent=False)
        input_channels, depth = 2 * len(self.offsets) + 2, grid_size.bit_length() - 2
        self.masker = _MaskNetwork(input_channels, width, depth) if has_mask else None
        self.units = nn.ModuleList(
            nn.Sequential(
                _build_block(width if i or has_mask else input_channels, width), nn.MaxPool2d(2)
            )
            for i in range(depth)
        )
        self.head = nn.Sequential(_build_block(width, width), nn.Conv2d(width, 2, 1))

    def iterate_updates(
        self,
        volumes: Sequence[Tensor],
        corners: Tensor,
        iterations: int,
        initial_corners: Tensor | None,
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return the (B, 4, 2) corners after each iteration, and the last mask."""
        quads, mask = [corners.repeat(len(volumes[0]), 1, 1)], None
        for i in range(iterations):
            quad, mask = self(
                volumes, quads[-1].detach() if initial_corners is None else initial_corners[i]
            )
            quads.append(quad)
        return quads[1:], mask

    def forward(self, volumes: Sequence[Tensor], quad: Tensor) -> tuple[Tensor, Tensor | None]:
        xy = planar.project_points(
            planar.compute_homography_from_corners(quad, INPUT_SIZE_PX), self.cells
        )
        windows = [planar.look_up_windows(scores, xy, self.offsets) for scores in volumes]
        x = torch.cat([*windows, (xy - self.cells) * (self.grid_size / 2)], 2)
        x, mask = torch.unflatten(x.mT, 2, (self.grid_size, self.grid_size)), None
        if self.masker is not None:
            x, mask = self.masker(x, self.units)
        for unit in self.units:
            x = unit(x)
        shift_cells = self.head(x).float().flatten(2).mT
        return quad + shift_cells * (2 / self.grid_size), mask


class _MaskNetwork(nn.Module):
    """IHN-mov's U-Net, whose contracting path is the aggregator's units. It needs no labels."""

    def __init__(self, input_channels: int, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.local = nn.Sequential(
            _build_block(input_channels, 2 * width), _build_block(2 * width, width)
        )
        self.bottom = _build_block(width, half)
        self.ups = nn.ModuleList(_build_block(half + width, half) for _ in range(depth))
        self.head = nn.Conv2d(half, 1, 3, padding=1)

    def forward(self, x: Tensor, units: nn.ModuleList) -> tuple[Tensor, Tensor]:
        maps = [self.local(x)]
        for unit in units:
            maps.append(unit(maps[-1]))
        x = self.bottom(maps.pop())
        for up, skip in zip(self.ups, reversed(maps), strict=True):
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            x = up(torch.cat([x, skip], 1))
        mask = torch.sigmoid(self.head(x))
        return mask * maps[0], mask
