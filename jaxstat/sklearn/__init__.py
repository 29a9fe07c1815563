"""Estimators for scikit-learn's pipelines and searches. Each stores jaxstat's result in `model_`.

As in scikit-learn, float32 data is fitted in float32, and all other data in float64.
"""

from jaxstat.sklearn._ensemble import (
    BaggingClassifier,
    BaggingRegressor,
    StackingClassifier,
    StackingRegressor,
)
from jaxstat.sklearn._mixture import GaussianMixture
from jaxstat.sklearn._spline import SplineRegressor

__all__ = [
    "BaggingClassifier",
    "BaggingRegressor",
    "GaussianMixture",
    "SplineRegressor",
    "StackingClassifier",
    "StackingRegressor",
]
