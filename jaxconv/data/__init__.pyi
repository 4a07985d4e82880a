from .augmentation import Augmentation
from .batching import Batches, BatchSource, augmented, batches
from .dataset import Dataset, Split
from .decoding import read_image
from .defaults import with_margin
from .images import Arrays
from .sampling import in_order, spread
from .sources import digits, open_dataset
from .survey import without_unreadable

__all__ = [
    "Arrays",
    "Augmentation",
    "BatchSource",
    "Batches",
    "Dataset",
    "Split",
    "augmented",
    "batches",
    "digits",
    "in_order",
    "open_dataset",
    "read_image",
    "spread",
    "with_margin",
    "without_unreadable",
]
