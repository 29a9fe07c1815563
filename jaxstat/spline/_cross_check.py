"""Comparison of a spline's Gibbs draws with NUTS on the equivalent NumPyro model."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxstat import mcmc
from jaxstat._core.execution import make_executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arguments import check_type, require_key
from jaxstat.mcmc._config import validate_config
from jaxstat.mcmc._cross_check import (
    check_same_rows,
    compare_with_nuts,
    map_draws,
    select_subsample_rows,
    validate_site_draws,
)
from jaxstat.spline._diagonalization import DiagonalizedModel, build_diagonalized_model
from jaxstat.spline._gibbs import DEFAULT_NUM_CHAINS, DEFAULT_NUM_WARMUP, sample_posterior
from jaxstat.spline._numpyro import compute_problem_design, run_numpyro_model
from jaxstat.spline._posterior import Posterior
from jaxstat.spline._problem import SplineProblem
from jaxstat.spline._statistics import ValidatedPairs, validate_pairs
from jaxstat.spline._sweep import RawDraw

# The curve is compared at this many rows.
NUM_COMPARED_ROWS = 10


@require_key
def cross_check(
    key: Array,
    x: DataLike,
    y: DataLike,
    posterior: Posterior,
    *,
    max_rows: int = 2000,
    **nuts: int,
) -> mcmc.CrossCheck:
    """Compare a posterior with NUTS on `numpyro_model`: the curve at some rows, τ and the noise.

    Args:
        key: the random key.
        x, y: the data that the posterior was drawn from.
        posterior: the result of `spline.gibbs`.
        max_rows: above this, both samplers run again on one subsample, and the report says so.
        **nuts: `num_chains`, `num_warmup` and `num_draws` of the NUTS run.

    Returns:
        The report; read its `agrees`, or print it.

    Raises:
        ValueError: under `jit` or `vmap`, or if the data does not match the posterior's.
    """
    check_type("posterior", posterior, Posterior)
    if not is_concrete(key, x, y, posterior):
        raise ValueError("cross_check reads the draws on the host: call it outside jit and vmap.")
    stored_problem = posterior._model.problem.gather_rows()
    data = _validate_same_shapes(x, y, stored_problem)
    rows, responses = DoubleWord.split(data.x.T), DoubleWord.split(data.y.T)
    problem = replace(stored_problem, rows=rows, responses=responses)

    subsample_key, gibbs_key, nuts_key = jax.random.split(key, 3)
    used_rows = np.arange(len(data.x)) if data.weights is None else np.flatnonzero(data.weights)
    subsample, note = select_subsample_rows(subsample_key, len(used_rows), max_rows)
    if note:
        check_same_rows(data.x.T, stored_problem.rows, data.weights)
        check_same_rows(data.y.T, stored_problem.responses, data.weights)
        problem, used_rows = _select_rows(problem, used_rows[subsample]), np.arange(len(subsample))
        config = validate_config(
            make_executor(key),
            num_chains=DEFAULT_NUM_CHAINS,
            num_warmup=DEFAULT_NUM_WARMUP,
            num_draws=None,
        )
        posterior = sample_posterior(gibbs_key, build_diagonalized_model(problem), config)

    order = used_rows[np.argsort(np.asarray(problem.rows.high)[0, used_rows])]
    compared_rows = order[np.linspace(0, len(order) - 1, NUM_COMPARED_ROWS).astype(int)]
    model, design = replace(posterior._model, problem=problem), compute_problem_design(problem)
    compute_quantities = Partial(_compute_quantities, model, np.asarray(design)[:, compared_rows])
    report = compare_with_nuts(
        nuts_key,
        validate_site_draws(_convert_to_sites(posterior._get_raw_draws(), model)),
        Partial(run_numpyro_model, model, design),
        functools.partial(map_draws, compute_quantities),
        posterior.plan.num_superchains,
        **nuts,
    )
    return replace(report, note=note)


def _validate_same_shapes(x: DataLike, y: DataLike, problem: SplineProblem) -> ValidatedPairs:
    num_terms, num_rows = problem.rows.high.shape
    data = validate_pairs(x, y, problem.weights if np.shape(x)[:1] == (num_rows,) else None)
    if (data.x.shape, data.y.shape) != ((num_rows, num_terms), (num_rows, 1)):
        raise ValueError(
            f"x and y have shapes {np.shape(x)} and {np.shape(y)}, but the posterior was drawn "
            f"from {num_rows} rows of {num_terms} columns and one response."
        )
    return data


def _select_rows(problem: SplineProblem, indices: np.ndarray) -> SplineProblem:
    rows, responses, weights = tree_index(
        (problem.rows, problem.responses, problem.weights), (..., indices)
    )
    noise_stds = problem.noise_stds
    noise_stds = tree_index(noise_stds, (..., indices)) if problem.has_row_noise else noise_stds
    return replace(problem, rows=rows, responses=responses, weights=weights, noise_stds=noise_stds)


@jax.jit
def _convert_to_sites(draws: RawDraw, model: DiagonalizedModel) -> dict[str, Array]:
    sites = {"scaled": draws.coefficients}
    if model.reduced.log_taus is None:
        sites["unit_tau"] = jnp.exp((draws.log_taus - model.log_taus[None, None]) / 2)
    if model.reduced.log_noise is None:
        sites["unit_noise"] = jnp.exp((draws.log_noise - model.log_noise) / 2)
    return sites


def _compute_quantities(
    model: DiagonalizedModel, design: Array, sites: Mapping[str, Array]
) -> dict[str, Array]:
    deviations = sites["scaled"] - model.fitted_coefficients
    curve = jnp.matmul(deviations, design, precision="highest")
    quantities = {"curve_minus_fit": model.reduced.scale * curve}
    log_variance_unit = 2 * jnp.log(model.reduced.scale)
    if "unit_tau" in sites:
        quantities["log_tau"] = 2 * jnp.log(sites["unit_tau"]) + model.log_taus + log_variance_unit
    if "unit_noise" in sites:
        log_noise = 2 * jnp.log(sites["unit_noise"]) + model.log_noise
        quantities["log_noise_variance"] = log_noise + log_variance_unit
    return quantities
