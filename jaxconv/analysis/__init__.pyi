from . import attacks, boosting, trees
from .attacks import Attacker

__all__ = ["Attacker", "attacks", "boosting", "trees"]
