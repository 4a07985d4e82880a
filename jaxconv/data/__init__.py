"""From files to batches: sources, decoding, bands, statistics, augmentation."""

from jaxconv.data.dataset import Dataset, Split
from jaxconv.data.decoding import read_image
from jaxconv.data.sources import digits, open_dataset

__all__ = ["Dataset", "Split", "digits", "open_dataset", "read_image"]
