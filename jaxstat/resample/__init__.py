"""Resamples and folds as row weights, and the bootstrap of any statistic."""

from jaxstat.resample._base_scheme import Scheme
from jaxstat.resample._bootstrap import bootstrap, parametric_bootstrap
from jaxstat.resample._event_intervals import average_uniqueness
from jaxstat.resample._folds import Folds, GroupFold, KFold, LeaveOneOut, PurgedFold, TimeFold
from jaxstat.resample._quantile import median, quantile
from jaxstat.resample._result import BootstrapResult
from jaxstat.resample._schemes import Bayesian, Block, Bootstrap, Grouped, Stratified, Subsample
from jaxstat.resample._sequential import Sequential

__all__ = [
    "Bayesian",
    "Block",
    "Bootstrap",
    "BootstrapResult",
    "Folds",
    "GroupFold",
    "Grouped",
    "KFold",
    "LeaveOneOut",
    "PurgedFold",
    "Scheme",
    "Sequential",
    "Stratified",
    "Subsample",
    "TimeFold",
    "average_uniqueness",
    "bootstrap",
    "median",
    "parametric_bootstrap",
    "quantile",
]
