"""The pure core: a state, the steps that change and score it, losses, optimizers and schedules.

The rest of jaxconv uses it through these names, as any other program does.
"""

from jaxconv.training.eval_step import make_eval_step
from jaxconv.training.losses import Loss, cross_entropy
from jaxconv.training.optimizers import adaptive, multipliers, sgd
from jaxconv.training.schedules import rate_schedule
from jaxconv.training.state import TrainState, init_state
from jaxconv.training.step import make_train_step

__all__ = [
    "Loss",
    "TrainState",
    "adaptive",
    "cross_entropy",
    "init_state",
    "make_eval_step",
    "make_train_step",
    "multipliers",
    "rate_schedule",
    "sgd",
]
