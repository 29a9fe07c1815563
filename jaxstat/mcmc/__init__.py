"""Run many Markov chains for any model, diagnose their convergence, and compare them with NUTS."""

from jaxstat.mcmc._cross_check import cross_check
from jaxstat.mcmc._cross_check_result import CrossCheck
from jaxstat.mcmc._diagnostics import ess, mcse, nested_rhat, rhat
from jaxstat.mcmc._gibbs import gibbs
from jaxstat.mcmc._result import Run
from jaxstat.mcmc._sampling import run

__all__ = ["CrossCheck", "Run", "cross_check", "ess", "gibbs", "mcse", "nested_rhat", "rhat", "run"]
