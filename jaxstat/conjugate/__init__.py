"""Conjugate families. Each has `update`, `log_predictive`, `log_evidence` and `sample`."""

from jaxstat.conjugate._dirichlet_categorical import BetaBernoulli, DirichletCategorical
from jaxstat.conjugate._least_squares import RegressionStatistics
from jaxstat.conjugate._linear_regression import LinearRegression
from jaxstat.conjugate._normal_inverse_wishart import NormalInverseWishart

__all__ = [
    "BetaBernoulli",
    "DirichletCategorical",
    "LinearRegression",
    "NormalInverseWishart",
    "RegressionStatistics",
]
