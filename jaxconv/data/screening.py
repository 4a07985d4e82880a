"""Checking images against what a model trained on, while they are loaded for it."""

from dataclasses import dataclass, field

import numpy as np

from jaxconv.console import note
from jaxconv.data import scales
from jaxconv.data.canvas import Canvas, Size
from jaxconv.data.images import Images
from jaxconv.data.loader import Loader
from jaxconv.data.sampling import spread
from jaxconv.errors import UserError, first_few

OR_ANY_SCALE = "If the values are right as they are, pass --any-scale"
_OFFSET_SAMPLE = 32
_SCENE_SIDES, _MOSTLY_CROPPED = 4, 3


@dataclass
class Findings:
    """By image. Unless it is `tolerant`, the first fault is raised instead of being listed.

    Attributes:
        empty: those in which every pixel is missing.
    """

    tolerant: bool = False
    faults: dict[int, str] = field(default_factory=dict)
    empty: set[int] = field(default_factory=set)


class ScreeningLoader:
    """`trained` are the levels of training, or None if the scale need not be checked."""

    def __init__(self, loader: Loader, trained: np.ndarray | None, findings: Findings) -> None:
        self.loader, self.findings = loader, findings
        self.measured = loader.preprocessing.canvas.bands.measured  # computed bands have no scale
        self.trained = trained = None if trained is None else trained[..., self.measured]
        self.sizes = np.zeros((len(loader), 2), np.int32)
        if trained is not None and len(loader):
            sample = loader.examine(indices := spread(len(loader), _OFFSET_SAMPLE))
            usable = np.delete(sample.canvases, [*sample.faults, *sample.empty], 0)
            if cause := scales.wrong_offset(self._levels_of(usable), trained):
                raise UserError(f"{names_of(loader.images, indices)}: {cause}. {OR_ANY_SCALE}")

    def __len__(self) -> int:
        return len(self.loader)

    def __call__(self, indices: np.ndarray) -> np.ndarray:
        found, numbers = self.loader.examine(indices), indices.tolist()
        if self.trained is not None:
            causes = scales.wrong_scales(self._levels_of(found.canvases), self.trained)
            for row, cause in causes.items():
                name = self.loader.images.name(numbers[row])
                found.faults.setdefault(row, f"{name}: {cause}. {OR_ANY_SCALE}")
        if not self.findings.tolerant:
            found.raise_first_fault()
        self.findings.faults |= {numbers[row]: fault for row, fault in found.faults.items()}
        self.findings.empty |= {numbers[row] for row in found.empty}
        self.sizes[indices] = found.sizes
        return found.canvases

    def _levels_of(self, canvases: np.ndarray) -> np.ndarray:
        return scales.levels_of(canvases)[..., self.measured]


def note_unsuited_sizes(
    images: Images, sizes: np.ndarray, canvas: Canvas, patch_size: Size | None = None
) -> None:
    """`sizes` has each image's height and width, or zeros if they are not known."""
    if not sizes.any():
        return
    if patch_size:
        scenes = np.flatnonzero((sizes >= _SCENE_SIDES * np.array(patch_size)).all(1))
        if len(scenes):
            note(
                f"{names_of(images, scenes)}: far larger than the {patch_size[0]}x{patch_size[1]} "
                "patches of training, and shrunk to one. Cut a scene into patches to classify it"
            )
    scales_to_fit = sizes / canvas.size
    is_cut = scales_to_fit.max(1) > _MOSTLY_CROPPED * scales_to_fit.min(1)
    if canvas.fit == "crop" and is_cut.any():
        note(
            f"{names_of(images, np.flatnonzero(is_cut))}: over two thirds is cropped away, and "
            "only the middle is seen. Cut such images up, or train with --fit warp"
        )


def names_of(images: Images, indices: np.ndarray, limit: int = 3) -> str:
    more = f" and {len(indices) - limit:,} more" if len(indices) > limit else ""
    return first_few([images.name(index) for index in indices[:limit].tolist()], limit) + more
