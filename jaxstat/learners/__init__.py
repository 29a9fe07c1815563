"""Learners that take row weights, so that any of them can be bagged or cross-validated."""

from jaxstat.learners._column_selector import Columns
from jaxstat.learners._gradient_descent import Gradient
from jaxstat.learners._linear import Linear
from jaxstat.learners._logistic import Logistic
from jaxstat.learners._predictor import Predictor
from jaxstat.learners._spline import Spline
from jaxstat.learners._tree import TreeClassifier, TreeRegressor

__all__ = [
    "Columns",
    "Gradient",
    "Linear",
    "Logistic",
    "Predictor",
    "Spline",
    "TreeClassifier",
    "TreeRegressor",
]
