"""For the author of an objective or an optimizer. docs/extending.md explains it."""

from lightron_core.batches import SIDE
from lightron_core.engine.matrices import WholeMatrices
from lightron_core.engine.optimizer import OPTIMIZERS, Optimizer, Update
from lightron_core.model.objective import (
    OBJECTIVES,
    Column,
    Objective,
    SecondModel,
    Terms,
    make_objective,
)
from lightron_core.model.prediction import Prediction, Vocabulary

__all__ = [
    "OBJECTIVES",
    "OPTIMIZERS",
    "SIDE",
    "Column",
    "Objective",
    "Optimizer",
    "Prediction",
    "SecondModel",
    "Terms",
    "Update",
    "Vocabulary",
    "WholeMatrices",
    "make_objective",
]
