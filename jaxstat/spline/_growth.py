"""Enlargement of the default basis until the residuals pass the lack-of-fit test."""

from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.spline._basis import BSpline, get_basis_sizes
from jaxstat.spline._fit_result import Fit
from jaxstat.spline._lack_of_fit import find_underfit_terms
from jaxstat.spline._prior import PriorLike
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._solver import fit_problem

MAX_NUM_BASIS = 640
# Limits on all the terms together: the functions added, and responses times functions squared.
MAX_ADDED_FUNCTIONS = 1280
MAX_MATRIX_ENTRIES = 2**24
# A larger basis is accepted if it raises the log evidence by this much.
MIN_EVIDENCE_GAIN = 3.0
# A larger basis is also tried for a term whose widest knot interval is this many times its median
# one, if the fit has more than this many effective degrees of freedom.
MAX_WIDTH_RATIO = 100
GROWTH_EDF_THRESHOLD = 12


class CandidateFit(NamedTuple):
    """A problem at one basis size, and its fit."""

    problem: SplineProblem
    fit: Fit
    is_underfit: HostOrDeviceArray
    """`(Y, J)`: whether a response fails the lack-of-fit test on a column."""


def flag_underfit_terms(problem: SplineProblem, fit: Fit) -> Array:
    """Return `find_underfit_terms` of a fit."""
    distribution = fit.distribution
    return find_underfit_terms(problem, distribution.origin, distribution.scale, distribution.mean)


def mark_underfit(fit: Fit, is_underfit: HostOrDeviceArray) -> Fit:
    """Return `fit` with `converged` false for the responses that have an underfit term."""
    if is_concrete(is_underfit) and not np.asarray(is_underfit).any():
        return fit
    converged = fit.diagnostics.converged & ~is_underfit.any(1)
    return replace(fit, diagnostics=replace(fit.diagnostics, converged=converged))


def select_terms_to_grow(
    bases: tuple[BSpline, ...], edf: Array, is_underfit: HostOrDeviceArray
) -> np.ndarray:
    """Return, for each term of a concrete fit, whether to try a larger basis.

    In a long tail or a small cluster a lack of fit resembles outliers, which the test ignores.
    """
    should_grow = np.asarray(is_underfit).any(0)
    for index, basis in enumerate(bases):
        widths = np.sort(np.diff(_to_numpy(basis.offsets)[basis.degree : basis.num_basis + 1]))
        if widths[-1] > MAX_WIDTH_RATIO * widths[len(widths) // 2]:
            should_grow[index] |= _to_numpy(edf).max() > GROWTH_EDF_THRESHOLD
    return should_grow


def _to_numpy(values: Array) -> np.ndarray:
    """Return `values` on the host, also under an eager `grad`."""
    return np.asarray(values if is_concrete(values) else lax.stop_gradient(values))


def _evaluate_candidate(problem: SplineProblem, fit: Fit | None = None) -> CandidateFit:
    fit = fit_problem(problem) if fit is None else fit
    return CandidateFit(problem, fit, flag_underfit_terms(problem, fit))


def grow_fit(
    problem: SplineProblem, prior: PriorLike, initial_fit: Fit | None = None
) -> CandidateFit:
    """Double the bases of the underfit terms, and return the candidate that the evidence favors.

    `initial_fit` is the fit of `problem`, if it has been computed. The result's `is_underfit` is
    true only where growth was impossible: under tracing, or at a size limit.
    """
    best = latest = _evaluate_candidate(problem, initial_fit)
    if not is_concrete(best.is_underfit):
        return best
    initial_sizes = sizes = np.array(get_basis_sizes(problem.bases))
    num_responses, max_size = len(best.is_underfit), min(MAX_NUM_BASIS, problem.num_rows)
    should_grow = select_terms_to_grow(problem.bases, best.fit.diagnostics.edf, best.is_underfit)
    while (should_grow := should_grow & (2 * sizes <= max_size)).any():
        sizes = np.where(should_grow, 2 * sizes, sizes)
        num_added, num_entries = (sizes - initial_sizes).sum(), num_responses * sizes.sum() ** 2
        if num_added > MAX_ADDED_FUNCTIONS or num_entries > MAX_MATRIX_ENTRIES:
            break
        latest = _evaluate_candidate(problem.resize_bases(tuple(sizes.tolist()), prior))
        gains = latest.fit.diagnostics.log_evidence - best.fit.diagnostics.log_evidence
        if gains.sum() > MIN_EVIDENCE_GAIN:
            best = latest
        should_grow = np.asarray(latest.is_underfit).any(0)
        if best is latest and not should_grow.any():
            # A bias too small for the test can still exceed the width of the bands.
            should_grow = sizes > initial_sizes
    is_underfit = np.asarray(latest.is_underfit)
    if is_underfit.any():
        warn_convergence(
            f"The residuals fail the lack-of-fit test on columns "
            f"{np.flatnonzero(is_underfit.any(0)).tolist()} of x at the largest default basis. "
            "The curve may be discontinuous, or the noise autocorrelated: pass num_basis."
        )
    return best._replace(is_underfit=is_underfit)
