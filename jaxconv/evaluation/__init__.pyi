from . import pictures, plots
from .metrics import Evaluation, paired_difference
from .scoring import method_of, split_to_score, without_copies

__all__ = [
    "Evaluation",
    "method_of",
    "paired_difference",
    "pictures",
    "plots",
    "split_to_score",
    "without_copies",
]
