"""Gaussian mixtures by EM and by many-chain Gibbs sampling."""

from jaxstat.mixture._api.cross_check import cross_check
from jaxstat.mixture._api.em import em, fit, statistics
from jaxstat.mixture._api.evidence import log_evidence
from jaxstat.mixture._api.gibbs import gibbs, sweep
from jaxstat.mixture._api.numpyro_models import numpyro_gibbs, numpyro_model, numpyro_prior
from jaxstat.mixture._api.posterior import Posterior
from jaxstat.mixture._api.prior import Prior
from jaxstat.mixture._api.selection import Selection, select
from jaxstat.mixture._em.result import Fit
from jaxstat.mixture._gaussian.conjugate import Conditional
from jaxstat.mixture._gaussian.coordinates import Unconstrained
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.statistics import Statistics
from jaxstat.mixture._selection.evidence import Evidence

__all__ = [
    "Conditional",
    "Evidence",
    "Fit",
    "GaussianMixture",
    "Posterior",
    "Prior",
    "Selection",
    "Statistics",
    "Unconstrained",
    "cross_check",
    "em",
    "fit",
    "gibbs",
    "log_evidence",
    "numpyro_gibbs",
    "numpyro_model",
    "numpyro_prior",
    "select",
    "statistics",
    "sweep",
]
