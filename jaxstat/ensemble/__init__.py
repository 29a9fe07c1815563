"""Bagging, stacking, model averaging, cross-validation and the bias-variance decomposition."""

from jaxstat.ensemble._bag_result import Bag, Diversity
from jaxstat.ensemble._bagging import Bagged, bag
from jaxstat.ensemble._bias_variance import Decomposition, bias_variance
from jaxstat.ensemble._cross_validation import cross_validate
from jaxstat.ensemble._held_out import CrossValidation, OutOfBag
from jaxstat.ensemble._log_score_weights import log_score_weights
from jaxstat.ensemble._model_averaging import Average, average
from jaxstat.ensemble._stack_result import Stack
from jaxstat.ensemble._stacking import stack
from jaxstat.ensemble._stacking_weights import stacking_weights
from jaxstat.ensemble._subset_averaging import average_subsets
from jaxstat.ensemble._subset_result import Subsets

__all__ = [
    "Average",
    "Bag",
    "Bagged",
    "CrossValidation",
    "Decomposition",
    "Diversity",
    "OutOfBag",
    "Stack",
    "Subsets",
    "average",
    "average_subsets",
    "bag",
    "bias_variance",
    "cross_validate",
    "log_score_weights",
    "stack",
    "stacking_weights",
]
