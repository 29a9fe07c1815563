"""Penalized splines and additive models, with a Gaussian prior on B-spline coefficients."""

from jaxstat.spline._basis import BSpline, Curve
from jaxstat.spline._cross_check import cross_check
from jaxstat.spline._fit import fit
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._gibbs import gibbs
from jaxstat.spline._numpyro import numpyro_model, numpyro_prior
from jaxstat.spline._posterior import Posterior
from jaxstat.spline._predictions import Band
from jaxstat.spline._statistics import statistics

__all__ = [
    "BSpline",
    "Band",
    "Curve",
    "Fit",
    "Posterior",
    "cross_check",
    "fit",
    "gibbs",
    "numpyro_model",
    "numpyro_prior",
    "statistics",
]
