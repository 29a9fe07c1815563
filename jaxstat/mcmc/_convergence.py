"""The convergence check that `Run.converged`, the stopping rules and the cross-check share."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import pytree
from jaxstat._core.tracing import get_array_namespace, get_float_dtype, is_eager, is_on_host
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.mcmc._diagnostic_formulas import (
    MIN_DRAWS,
    compute_min_ess,
    compute_rhat,
    estimate_rhat_and_ess,
)
from jaxstat.mcmc._diagnostics import Formula, map_scalars
from jaxstat.mcmc._outliers import OutlierTest, detect_outlying_chains, subsample_draws

MAX_RHAT, MIN_ESS = 1.01, 400.0
# The nested R-hat of few independent draws can exceed MAX_RHAT, so its limit may rise to this.
MAX_NESTED_RHAT = 1.05
# The screening pass thins long runs to about this many draws per chain, and in total.
SCREENING_LENGTH, SCREENING_SIZE = 250, 10_000
# Without superchains it reads at most this many chains. The other checks read every chain.
MAX_SCREENING_CHAINS = 8192
# A scalar is recomputed from all draws if its screened R-hat - 1 is in this range of multiples of
# the limit's, or if its screened ESS is below this multiple of the limit.
BORDERLINE_RHAT_FACTORS, BORDERLINE_ESS_FACTOR = (0.5, 1.25), 2
# Shorter chains have too few lags for a sum of autocorrelations.
MIN_AUTOCORRELATION_LENGTH = 20
# If a scalar fails on R-hat, chains beyond this separation are also reported as outlying.
MIN_REPORTED_SEPARATION = 10
# Large floats are integers by rounding, so only smaller values show that a variable is discrete.
MAX_DISCRETE_VALUE = 2**16


@dataclasses.dataclass(frozen=True)
class ConvergenceCriteria:
    rhat_limit: float
    ess_limit: float
    num_superchains: int | None


@pytree
class ConvergenceReport:
    """Whether chains have converged, and why not. Scalars are indexed in variable order."""

    converged: HostOrDeviceArray
    max_rhat: HostOrDeviceArray
    rhat_limit: HostOrDeviceArray
    min_ess: HostOrDeviceArray
    ess_limit: HostOrDeviceArray
    is_finite: HostOrDeviceArray
    worst_scalars: HostOrDeviceArray
    """`(2,)`: the indices of the scalars with the largest R-hat and with the smallest ESS."""
    is_stuck: HostOrDeviceArray
    """`(scalar,)`: whether it is constant, although it should vary."""
    outlying_scalars: HostOrDeviceArray
    """`(chain,)`: the index of a scalar in which the chain is far from the others, or -1."""


class _ScalarDiagnostics(NamedTuple):
    rhat: HostOrDeviceArray
    ess: HostOrDeviceArray
    is_stuck: HostOrDeviceArray
    are_all_finite: HostOrDeviceArray | np.bool_
    outliers: OutlierTest


def compute_rhat_limit(num_chains: int, num_draws: int, num_superchains: int | None) -> float:
    """Return `MAX_RHAT`, or if larger an upper quantile of independent draws' nested R-hat."""
    if num_superchains is None:
        return MAX_RHAT
    num_groups = num_superchains * (2 if num_draws >= MIN_DRAWS else 1)
    # The variance of the group means is chi-squared / (dof * group size). This is its quantile at
    # 4 standard deviations, by the Wilson-Hilferty approximation.
    variance = 2 / (9 * (num_groups - 1))
    ratio = (1 - variance + 4 * variance**0.5) ** 3 * num_groups / (num_chains * num_draws)
    return max(MAX_RHAT, min(math.sqrt(1 + ratio), MAX_NESTED_RHAT))


def diagnose_draws(
    variables: list[HostOrDeviceArray],
    is_fixed: np.ndarray,
    criteria: ConvergenceCriteria,
    executor: Executor,
) -> ConvergenceReport:
    """Check `(chain, draw, ...)` arrays. `is_fixed` marks the scalars that may be constant.

    The report is on the host, unless the arrays are traced.
    """
    if not is_eager(variables):
        diagnostics = _screen_on_device(variables, is_fixed, criteria, executor)
        return _make_report_on_device(diagnostics, criteria)
    if is_on_host(variables):
        variables = [np.asarray(variable) for variable in variables]
        diagnostics = _screen_scalars(variables, is_fixed, criteria, executor)
    else:
        diagnostics = jax.device_get(_screen_on_device(variables, is_fixed, criteria, executor))
    return _make_report(_refine_borderline(variables, diagnostics, criteria, executor), criteria)


def diagnose_online_summary(
    columns: Mapping[str, np.ndarray],
    variables: list[HostOrDeviceArray],
    is_fixed: np.ndarray,
    criteria: ConvergenceCriteria,
) -> ConvergenceReport:
    """Check the `columns` of online moments, and the stored draws of the same `variables`."""
    arrays = [np.asarray(variable) for variable in variables]
    subsample = _concatenate_scalars([subsample_draws(array) for array in arrays], np.float64)
    diagnostics = _ScalarDiagnostics(
        rhat=columns["r_hat" if criteria.num_superchains is None else "nested_r_hat"],
        ess=columns["ess_mean"],
        is_stuck=_find_stuck_scalars(arrays, columns["sd"] == 0, is_fixed),
        are_all_finite=np.isfinite(columns["mean"]).all(),
        outliers=detect_outlying_chains(subsample),
    )
    return _make_report(diagnostics, criteria)


def _make_report(
    diagnostics: _ScalarDiagnostics, criteria: ConvergenceCriteria
) -> ConvergenceReport:
    xp, dtype = get_array_namespace(diagnostics.rhat), get_float_dtype()
    is_defined = diagnostics.are_all_finite & ~diagnostics.is_stuck
    rhat = xp.where(is_defined, diagnostics.rhat, np.nan).astype(dtype)
    ess = xp.where(is_defined, diagnostics.ess, np.nan).astype(dtype)
    separation, is_significant = diagnostics.outliers
    is_separated = separation > MIN_REPORTED_SEPARATION
    is_outlying = is_significant | (is_separated & (rhat > criteria.rhat_limit)[None])
    # XLA's maximum does not always propagate NaN.
    max_rhat = xp.where(xp.isnan(rhat).any(), np.nan, rhat.max())
    min_ess = xp.where(xp.isnan(ess).any(), np.nan, ess.min())
    is_within_limits = (max_rhat <= criteria.rhat_limit) & (min_ess >= criteria.ess_limit)
    return ConvergenceReport(
        converged=xp.asarray(is_within_limits & ~is_outlying.any()),
        max_rhat=max_rhat,
        rhat_limit=xp.asarray(criteria.rhat_limit, dtype),
        min_ess=min_ess,
        ess_limit=xp.asarray(criteria.ess_limit, dtype),
        is_finite=xp.asarray(diagnostics.are_all_finite),
        worst_scalars=xp.stack([rhat.argmax(), ess.argmin()]).astype(np.int32),
        is_stuck=diagnostics.is_stuck,
        outlying_scalars=xp.where(is_outlying.any(1), is_outlying.argmax(1), -1).astype(np.int32),
    )


@np.errstate(all="ignore")
def _screen_scalars(
    variables: list[HostOrDeviceArray],
    is_fixed: HostOrDeviceArray,
    criteria: ConvergenceCriteria,
    executor: Executor,
) -> _ScalarDiagnostics:
    """Estimate R-hat and ESS from thinned draws, which avoids most of the sorting."""
    xp, (num_chains, num_draws) = get_array_namespace(variables[0]), variables[0].shape[:2]
    if xp is not np:
        variables = jax.lax.stop_gradient(variables)
    num_superchains, dtype = criteria.num_superchains, get_float_dtype()
    stride = max(1, min(num_draws // SCREENING_LENGTH, num_chains * num_draws // SCREENING_SIZE))
    chain_indices: slice | np.ndarray = slice(None)
    if num_superchains is None and num_chains > MAX_SCREENING_CHAINS:
        rng = np.random.default_rng(0)
        chain_indices = rng.choice(num_chains, MAX_SCREENING_CHAINS, replace=False)
    thinned = _concatenate_scalars([draws[chain_indices, ::stride] for draws in variables], dtype)
    if num_superchains is None and num_draws < MIN_DRAWS:
        rhat = ess = xp.full(len(is_fixed), np.nan)
    else:
        estimates = map_scalars(estimate_rhat_and_ess, thinned, executor, num_superchains)
        rhat, ess = xp.asarray(estimates).T
    # On the host, one draw per chain usually rules out a constant without a pass over all draws.
    is_constant = (thinned[:, -1] == thinned[:1, 0]).all(0)
    if xp is not np or is_constant.any():
        is_constant = xp.concatenate(
            [(draws == draws[:1, :1]).all((0, 1)).ravel() for draws in variables]
        )
    return _ScalarDiagnostics(
        rhat=rhat,
        ess=ess,
        is_stuck=_find_stuck_scalars(variables, is_constant, is_fixed),
        are_all_finite=xp.array([xp.isfinite(draws).all() for draws in variables]).all(),
        outliers=detect_outlying_chains(
            _concatenate_scalars([subsample_draws(draws) for draws in variables], dtype)
        ),
    )


_make_report_on_device = jax.jit(_make_report, static_argnames="criteria")
_screen_on_device = jax.jit(_screen_scalars, static_argnames=("criteria", "executor"))


def _refine_borderline(
    variables: list[HostOrDeviceArray],
    screened: _ScalarDiagnostics,
    criteria: ConvergenceCriteria,
    executor: Executor,
) -> _ScalarDiagnostics:
    """Recompute from all draws the screened values that could be on either side of a limit."""
    rhat, ess = np.array(screened.rhat), np.array(screened.ess)
    low, high = (1 + factor * (criteria.rhat_limit - 1) for factor in BORDERLINE_RHAT_FACTORS)
    if not (screened.are_all_finite and rhat.max() <= high):
        return screened

    def recompute(formula: Formula, mask: np.ndarray, num_superchains: int | None) -> np.ndarray:
        results: list[HostOrDeviceArray] = [np.zeros(0)]
        for variable, is_selected in zip(variables, _split_scalars(variables, mask), strict=True):
            if not is_selected.any():
                continue
            draws = variable.reshape(*variable.shape[:2], -1)
            if isinstance(draws, np.ndarray):
                values = map_scalars(formula, draws[:, :, is_selected], executor, num_superchains)
            else:  # An accelerator would recompile for each number of selected scalars.
                values = np.asarray(map_scalars(formula, draws, executor, num_superchains))
                values = values[is_selected]
            results.append(values)
        return np.concatenate(results)

    is_borderline = rhat > low
    rhat[is_borderline] = recompute(compute_rhat, is_borderline, criteria.num_superchains)
    if variables[0].shape[1] >= MIN_AUTOCORRELATION_LENGTH:
        is_borderline = ess < BORDERLINE_ESS_FACTOR * criteria.ess_limit
        ess[is_borderline] = recompute(compute_min_ess, is_borderline, None)
    return screened._replace(rhat=rhat, ess=ess)


def _concatenate_scalars(
    variables: Sequence[HostOrDeviceArray], dtype: DTypeLike
) -> HostOrDeviceArray:
    """Return one `(chain, draw, scalar)` array."""
    arrays = [
        draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:])).astype(dtype)
        for draws in variables
    ]
    return get_array_namespace(arrays[0]).concatenate(arrays, -1)


def _split_scalars(
    variables: Sequence[HostOrDeviceArray], values: HostOrDeviceArray
) -> list[HostOrDeviceArray]:
    """Split `values`, which has one entry per scalar, into one array per variable."""
    ends = np.cumsum([math.prod(draws.shape[2:]) for draws in variables])
    return get_array_namespace(values).split(values, ends[:-1])


def _find_stuck_scalars(
    variables: Sequence[HostOrDeviceArray],
    is_constant: HostOrDeviceArray,
    is_fixed: HostOrDeviceArray,
) -> HostOrDeviceArray:
    """Return which constant scalars are not declared fixed.

    An element of a discrete variable is exempt if others vary: its posterior may be a point mass.
    """
    xp, exempt_masks = get_array_namespace(is_constant), []
    for draws, constant_mask in zip(variables, _split_scalars(variables, is_constant), strict=True):
        is_discrete = draws.dtype.kind in "biu"
        if not is_discrete:
            last = draws[:, -1]
            is_discrete = ((last == xp.round(last)) & (xp.abs(last) < MAX_DISCRETE_VALUE)).all()
        exempt_masks.append(xp.full(len(constant_mask), is_discrete & ~constant_mask.all()))
    return is_constant & ~is_fixed & ~xp.concatenate(exempt_masks)
