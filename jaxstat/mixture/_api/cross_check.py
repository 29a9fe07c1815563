"""The comparison of a mixture's posterior with NUTS on the same model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arguments import check_type, require_key
from jaxstat._core.validation.arrays import validate_data
from jaxstat.mcmc import CrossCheck
from jaxstat.mcmc._cross_check import (
    check_same_rows,
    compare_with_nuts,
    compute_thinning,
    map_draws,
    select_subsample_rows,
    validate_site_draws,
)
from jaxstat.mixture._api.gibbs import gibbs
from jaxstat.mixture._api.numpyro_models import make_numpyro_model
from jaxstat.mixture._api.numpyro_sites import (
    compute_site_scale,
    convert_from_sites,
    convert_to_sites,
)
from jaxstat.mixture._api.posterior import Posterior
from jaxstat.mixture._api.prior import Prior, check_prior
from jaxstat.mixture._protocol import get_family

# The mixture's density is compared at this many rows.
NUM_TEST_ROWS = 6


class _Observations(NamedTuple):
    rows: np.ndarray
    imputed_rows: np.ndarray
    """`rows` with the columns' medians for missing values."""
    weights: np.ndarray | None
    labels: np.ndarray | None


@require_key
def cross_check(
    key: Array,
    x: DataLike,
    posterior: Posterior,
    *,
    max_rows: int = 1000,
    prior: Prior | None = None,
    **nuts: int,
) -> CrossCheck:
    """Compare a posterior with NUTS on `numpyro_model`, in quantities invariant to the labels.

    Args:
        key: a random key.
        x: the data from which `posterior` was drawn.
        posterior: the result of `gibbs`.
        max_rows: with more rows, both samplers run on one subsample, and the report says so.
        prior: the prior for NUTS; by default that of `posterior`.
        **nuts: `num_chains`, `num_warmup` and `num_draws` of the NUTS run.

    Returns:
        The report. If it is inconclusive, the call warns.

    Raises:
        ValueError: if the arguments are traced or inconsistent, or parameters were fixed.
    """
    prior = _validate_arguments(key, x, posterior, prior)
    target, draws = posterior._target, posterior._get_raw_draws().model
    num_components, covariance = draws.num_components, draws.covariance
    stored_rows, weights, labels = target.dataset.to_numpy()
    rows = np.asarray(validate_data(x, weights, allow_nan=True)[0])
    if target.redundancy is not None:
        rows, prior = rows[:, target.redundancy.indices], target.redundancy.marginalize_prior(prior)
    imputed_rows = np.where(np.isnan(rows), np.nanmedian(stored_rows, 0), rows)

    subsample_key, gibbs_key, nuts_key = jax.random.split(key, 3)
    row_indices = np.arange(len(rows)) if weights is None else np.flatnonzero(weights)
    selected, subsample_note = select_subsample_rows(subsample_key, len(row_indices), max_rows)
    data = tree_index(_Observations(rows, imputed_rows, weights, labels), row_indices[selected])
    num_superchains = posterior.plan.num_superchains
    if subsample_note:
        expected_rows = DoubleWord.split(np.nan_to_num(stored_rows).T)
        check_same_rows(np.nan_to_num(rows).T, expected_rows, weights)
        num_superchains = None
        draws = gibbs(
            gibbs_key,
            data.rows,
            num_components,
            covariance=covariance,
            prior=target.prior,
            sample_weight=data.weights,
            labels=data.labels,
        ).draws

    draws = tree_index(draws, np.s_[:, :: compute_thinning(*draws.log_weights.shape[:2])])
    sites = validate_site_draws(_convert_draws_to_sites(draws, prior))
    # As pytrees, both functions compile once for all data and priors of one shape.
    function = make_numpyro_model(num_components, covariance, bool(np.isnan(data.rows).any()))
    model = Partial(function, DoubleWord.split(data.rows), prior, data.weights, data.labels)
    site_scale, test_rows = compute_site_scale(prior, covariance), _select_test_rows(data)
    measure = functools.partial(
        map_draws, Partial(_compute_invariants, prior, site_scale, test_rows)
    )
    report = compare_with_nuts(nuts_key, sites, model, measure, num_superchains, **nuts)
    return replace(report, note=subsample_note)


def _validate_arguments(
    key: Array, x: DataLike, posterior: Posterior, prior: Prior | None
) -> Prior:
    """Return the prior for NUTS."""
    check_type("posterior", posterior, Posterior)
    if not is_concrete(key, x, posterior):
        raise ValueError("cross_check needs concrete draws, so call it outside jit and vmap.")
    target, draws = posterior._target, posterior.draws
    prior = posterior.prior if prior is None else prior
    check_prior(prior, draws.covariance, draws.num_components, draws.dim)
    shape, expected_shape = np.shape(x), (target.dataset.num_rows, draws.dim)
    if (*shape[:1], *(shape[1:] or (1,))) != expected_shape:
        raise ValueError(f"x has shape {shape}, but the posterior was drawn from {expected_shape}.")
    if target.fixed is not None:
        raise ValueError("posterior has fixed parameters, which numpyro_model does not support.")
    return prior


def _select_test_rows(data: _Observations) -> DoubleWord:
    """Return `(D, NUM_TEST_ROWS)` rows at evenly spaced quantiles of the first column."""
    rows = data.imputed_rows
    ranks = ((np.arange(NUM_TEST_ROWS) + 0.5) / NUM_TEST_ROWS * len(rows)).astype(int)
    return DoubleWord.split(rows[np.argsort(rows[:, 0])[ranks]].T)


_convert_draws_to_sites = jax.jit(jax.vmap(jax.vmap(convert_to_sites, (0, None)), (0, None)))


def _compute_invariants(
    prior: Prior, site_scale: Array, test_rows: DoubleWord, sites: dict[str, Array]
) -> dict[str, Array]:
    """Return label-invariant quantities. The weights suppress the noise of empty components."""
    model = convert_from_sites(sites, prior, site_scale)
    weights, offsets = model.weights[:, None], model.locations - prior.location[None]
    mean, scale = (weights * offsets).sum(0), linalg.compute_marginal_std(prior.scale_cholesky)
    scaled_variance = (weights * ((offsets - mean[None]) / scale[None]) ** 2).sum(0)
    log_volumes = linalg.log_determinant(model.cholesky_factors, model.dim)
    return {
        "largest_weight": weights.max(),
        "sum_squared_weights": (weights**2).sum(),
        "mean_minus_prior_mean": mean,
        "sd_between": scale * jnp.sqrt(scaled_variance),
        "sd_within": (weights * linalg.compute_marginal_std(model.cholesky_factors)).sum(0),
        "log_volume": (weights[:, 0] * log_volumes).sum(),
        "log_density": jax.nn.logsumexp(get_family(model).compute_log_joint(model, test_rows), 0),
    }
