"""`mcmc.cross_check`: compare any sampler's draws with NumPyro's NUTS on the same model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxstat._core.execution import make_executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import tree_index
from jaxstat._core.table import flatten_by_name, list_element_names
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike
from jaxstat._core.user_code.callables import make_static_value
from jaxstat._core.validation.arguments import require_key, validate_integer, warn_convergence
from jaxstat._core.validation.arrays import check_values
from jaxstat.mcmc._convergence import ConvergenceCriteria, ConvergenceReport, diagnose_draws
from jaxstat.mcmc._convergence_messages import describe_failed_criteria, describe_outlying_chains
from jaxstat.mcmc._cross_check_result import CrossCheck
from jaxstat.mcmc._diagnostic_formulas import MIN_DRAWS
from jaxstat.mcmc._diagnostics import center_draws, validate_draws, validate_num_superchains
from jaxstat.mcmc._nuts import NutsConfig, Sites, make_static_model, run_nuts
from jaxstat.mcmc._rank_test import MIN_BATCHES, RankTest, compare_ranks, find_extreme_chains

# The minimum number of draws over all chains.
MIN_TOTAL_DRAWS = 4 * MIN_BATCHES
# Longer runs are thinned to about this many draws in total, but to at least this many per chain.
MAX_TOTAL_DRAWS, MIN_THINNED_LENGTH = 32_000, 8
# The test's standard errors allow for autocorrelation, so this looser R-hat counts as mixed.
MAX_MIXED_RHAT = 1.05
# NUTS is repeated with each of these numbers of steps per draw, until its chains mix.
NUTS_THINNING = 1, 10
# A comparison is inconclusive above this fraction of divergences, or if it would miss a shift of
# this many posterior standard deviations.
MAX_DIVERGENT_FRACTION, MAX_DETECTABLE_SHIFT = 0.05, 0.5
FIRST_DRAW = np.s_[0, 0, ...]


class RowSubsample(NamedTuple):
    indices: np.ndarray
    note: str
    """The sentence for `CrossCheck.note`, which is empty if all rows are selected."""


@require_key
def cross_check(
    key: Array,
    draws: Mapping[str, ArrayLike],
    numpyro_model: Callable[..., object],
    *args: object,
    quantities: Callable[[dict[str, Array]], PyTree] | None = None,
    num_superchains: int | None = None,
    num_chains: int = 32,
    num_warmup: int = 200,
    num_draws: int = 200,
) -> CrossCheck:
    """Compare draws with those of NUTS, in location and in spread.

    The NUTS chains start from evenly spaced quantiles of `draws`. The check is inconclusive, and
    warns, unless the chains of both samplers mix in every quantity.

    Args:
        key: a random key for NUTS.
        draws: a dict of `(chain, draw, ...)` arrays, with the names of the model's sites.
        numpyro_model: a NumPyro model.
        args: the arguments of `numpyro_model`.
        quantities: a function from one draw, a dict, to a dict of the arrays to compare. By
            default they are the sites that both samplers have.
        num_superchains: that of the run that produced `draws`, if its chains are short.
        num_chains: the number of NUTS chains.
        num_warmup: the number of NUTS warm-up steps.
        num_draws: the number of NUTS draws per chain.

    Returns:
        The comparison of each quantity, and the overall result `agrees`.

    Raises:
        ValueError: if `draws` is too small, is not finite or does not match the model's sites, or
            if the model has a discrete latent site.
    """
    site_draws = validate_site_draws(draws)
    # The arguments stay concrete, as NumPyro models may require.
    model = make_static_model(lambda: numpyro_model(*args), key, tree_index(site_draws, FIRST_DRAW))

    def compute_quantities(sites: Sites) -> PyTree:
        if quantities is None:
            return sites
        return map_draws(
            Partial(make_static_value(quantities, tree_index(sites, FIRST_DRAW))), sites
        )

    sizes = {"num_chains": num_chains, "num_warmup": num_warmup, "num_draws": num_draws}
    return compare_with_nuts(key, site_draws, model, compute_quantities, num_superchains, **sizes)


def compare_with_nuts(
    key: Array,
    draws: dict[str, np.ndarray],
    model: Partial,
    compute_quantities: Callable[[Sites], PyTree],
    num_superchains: int | None,
    *,
    num_chains: int = 32,
    num_warmup: int = 200,
    num_draws: int = 200,
) -> CrossCheck:
    """Run `cross_check` on validated draws. `compute_quantities` takes all draws of a sampler."""
    config = NutsConfig(
        num_chains=validate_integer("num_chains", num_chains, MIN_BATCHES),
        num_warmup=validate_integer("num_warmup", num_warmup),
        num_draws=validate_integer("num_draws", num_draws),
    )

    def compute_named_quantities(sites: Sites) -> dict[str, np.ndarray]:
        values = flatten_by_name(compute_quantities(sites), "quantity")
        return {name: np.asarray(value, np.float64) for name, value in values.items()}

    quantities = compute_named_quantities(draws)
    all_scalars = _concatenate_scalars(quantities, list(quantities))
    if num_superchains is not None:
        num_superchains = validate_num_superchains(num_superchains, *all_scalars.shape[:2])
    indices = _select_start_indices(all_scalars, config.num_chains)
    starts = {name: array.reshape(-1, *array.shape[2:])[indices] for name, array in draws.items()}
    for thin in NUTS_THINNING:
        nuts_sites, is_divergent = jax.device_get(run_nuts(key, starts, model, config, thin))
        nuts_quantities = compute_named_quantities(nuts_sites)
        common_names = _list_common_names(quantities, nuts_quantities)
        scalars = _concatenate_scalars(quantities, common_names)
        nuts_scalars = _concatenate_scalars(nuts_quantities, common_names)
        is_fixed = (nuts_scalars == scalars[:1, :1]).all((0, 1))
        test, nuts_report = (
            compare_ranks(scalars, nuts_scalars),
            _diagnose_mixing(nuts_scalars, is_fixed),
        )
        if (
            nuts_report.converged
            or test.is_significant
            or is_divergent.mean() > MAX_DIVERGENT_FRACTION
        ):
            break

    names = tuple(
        row for name in common_names for row in list_element_names(name, quantities[name].shape[2:])
    )
    report = _diagnose_mixing(scalars, is_fixed, num_superchains)
    is_extreme = find_extreme_chains(scalars, nuts_scalars)
    outlying_scalars = np.where(is_extreme.any(1), is_extreme.argmax(1), -1)
    if nuts_report.converged and len(report.outlying_scalars) == len(scalars):
        outlying_scalars = np.maximum(outlying_scalars, report.outlying_scalars)
    discrepancy = describe_outlying_chains(outlying_scalars, names)
    reason = _explain_inconclusive(
        test, report, nuts_report, is_divergent.mean(), bool(discrepancy), names
    )
    if message := reason and f"The check is inconclusive: {reason}":
        warn_convergence(message)
    omitted = [name for name in quantities if name not in common_names]
    return CrossCheck(
        means=np.stack([scalars.mean((0, 1)), nuts_scalars.mean((0, 1))]),
        standard_deviations=np.stack([scalars.std((0, 1)), nuts_scalars.std((0, 1))]),
        **test._asdict(),
        num_divergent=int(is_divergent.sum()),
        names=names,
        inconclusive_reason=message,
        discrepancy=discrepancy,
        note=f"Not compared, as the model has no such sites: {omitted}." if omitted else "",
    )


def _explain_inconclusive(
    test: RankTest,
    report: ConvergenceReport,
    nuts_report: ConvergenceReport,
    divergent_fraction: float,
    has_outlying_chains: bool,
    names: Sequence[str],
) -> str:
    """Return why the comparison is inconclusive, or "" if it is conclusive."""
    if divergent_fraction > MAX_DIVERGENT_FRACTION:
        return (
            f"NUTS diverged on {divergent_fraction:.0%} of its draws, as it does under very sparse "
            "or vague priors. Repeat the check with a less extreme prior."
        )
    # If NUTS has moved away from the draws, they disagree whatever its mixing and the power.
    if has_outlying_chains or (report.converged and test.is_significant):
        return ""
    if not report.converged:
        return (
            f"the chains in draws have not mixed. {describe_failed_criteria(report, names)} Run "
            "them longer, pass num_superchains, or pass quantities that are invariant to label "
            "switching."
        )
    if not nuts_report.converged:
        return (
            f"the NUTS chains have not mixed. {describe_failed_criteria(nuts_report, names)} Raise "
            "num_warmup and num_draws, or pass quantities that are equal in all modes."
        )
    if test.detectable_shift > MAX_DETECTABLE_SHIFT:
        return "it has insufficient power. Pass more draws, and raise num_draws."
    return ""


def _list_common_names(
    quantities: dict[str, np.ndarray], nuts_quantities: dict[str, np.ndarray]
) -> list[str]:
    shapes = {name: array.shape[2:] for name, array in quantities.items()}
    nuts_shapes = {name: array.shape[2:] for name, array in nuts_quantities.items()}
    names = [name for name in shapes if name in nuts_shapes]
    if not names or any(shapes[name] != nuts_shapes[name] for name in names):
        raise ValueError(f"draws has {shapes}, which does not match the model's {nuts_shapes}.")
    return names


def _diagnose_mixing(
    scalars: np.ndarray, is_fixed: np.ndarray, num_superchains: int | None = None
) -> ConvergenceReport:
    """Check convergence without a limit on the ESS, which the test's power replaces."""
    if num_superchains is None and scalars.shape[1] < MIN_DRAWS:
        scalars = scalars.reshape(1, -1, scalars.shape[2])
    criteria = ConvergenceCriteria(MAX_MIXED_RHAT, 0.0, num_superchains)
    return diagnose_draws([center_draws(scalars).draws], is_fixed, criteria, make_executor())


def _concatenate_scalars(arrays: dict[str, np.ndarray], names: list[str]) -> np.ndarray:
    """Return the `arrays` with `names` as one `(chain, draw, scalar)` array."""
    return np.concatenate([arrays[name].reshape(*arrays[name].shape[:2], -1) for name in names], -1)


def _select_start_indices(scalars: np.ndarray, num_starts: int) -> np.ndarray:
    """Return draws at even quantiles of the first principal component, which separates modes."""
    points = np.nan_to_num(scalars.reshape(-1, scalars.shape[-1]))
    points = (points - points.mean(0)) / np.where(points.std(0) > 0, points.std(0), 1)
    order = np.argsort(points @ np.linalg.eigh(points.T @ points).eigenvectors[:, -1])
    return order[((np.arange(num_starts) + 0.5) * len(order) / num_starts).astype(int)]


def validate_site_draws(draws: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """Return finite `(chain, draw, ...)` host arrays, thinned to the size of a comparison."""
    if not isinstance(draws, Mapping) or not draws or not is_concrete(draws):
        raise ValueError("draws must be a dict of (chain, draw, ...) arrays, outside jit.")
    arrays = {
        name: np.asarray(validate_draws(f"draws[{name!r}]", draws[name], 1)) for name in draws
    }
    shapes = {array.shape[:2] for array in arrays.values()}
    if len(shapes) > 1 or math.prod(min(shapes)) < MIN_TOTAL_DRAWS:
        raise ValueError(
            f"draws must share their (chain, draw) axes and number at least {MIN_TOTAL_DRAWS}, but "
            f"have {sorted(shapes)}."
        )
    for name, array in arrays.items():
        check_values(f"draws[{name!r}]", array, np.isfinite, "finite")
    return {name: array[:, :: compute_thinning(*array.shape[:2])] for name, array in arrays.items()}


def compute_thinning(num_chains: int, num_draws: int) -> int:
    """Return the stride that leaves as many draws as a comparison uses."""
    return max(1, min(num_chains * num_draws // MAX_TOTAL_DRAWS, num_draws // MIN_THINNED_LENGTH))


@jax.jit
def map_draws(function: Callable, sites: PyTree) -> PyTree:
    """Apply `function`, a callable pytree, to each draw of `(chain, draw, ...)` arrays."""
    return jax.vmap(jax.vmap(function))(sites)


def select_subsample_rows(key: Array, num_rows: int, max_rows: int) -> RowSubsample:
    """Select the rows of a model's data on which to compare the samplers."""
    max_rows = validate_integer("max_rows", max_rows, 2)
    if num_rows <= max_rows:
        return RowSubsample(np.arange(num_rows), "")
    note = (
        f"Both samplers were run again on a subsample of {max_rows:,} of the {num_rows:,} rows; "
        "raise max_rows to check the posterior's own draws."
    )
    indices = jax.random.choice(key, num_rows, (max_rows,), replace=False)
    return RowSubsample(np.asarray(indices), note)


def check_same_rows(rows: ArrayLike, stored_rows: DoubleWord, weights: ArrayLike | None) -> None:
    """Raise unless the `(D, N)` `rows` are a posterior's data, which a subsample cannot show."""
    is_used = slice(None) if weights is None else np.asarray(weights) > 0
    actual, expected = np.asarray(rows, np.float64)[:, is_used], stored_rows.to_numpy()[:, is_used]
    if (np.abs(actual - expected) > 1e-6 * np.abs(expected)).any():
        raise ValueError("The data differs from that which the posterior was drawn from.")
