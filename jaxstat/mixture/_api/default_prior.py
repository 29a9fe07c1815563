"""The hyperparameters of the default prior, which is weak and in the scale of a pilot fit.

A scale from the total variance, or a constant `mean_precision`, would inflate the variances of
well-separated clusters many times. So the scale follows the variance within the clusters, and the
precision of the means follows the distances between them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.execution import make_executor
from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.pytree import construct_unchecked, tree_index
from jaxstat._core.tracing import is_concrete
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.conjugate._normal_inverse_wishart import NormalParameters
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import ValidatedInput
from jaxstat.mixture._em.multistart import run_multistart
from jaxstat.mixture._em.result import Fit
from jaxstat.mixture._em.rounds import DEFAULT_MAX_STEPS
from jaxstat.mixture._gaussian.density import get_dense_factors
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.family import GaussianFamily
from jaxstat.mixture._gaussian.redundancy import Redundancy, has_too_few_rows
from jaxstat.mixture._model.constraints import ModelConstraints
from jaxstat.mixture._selection.grid_search import find_best_candidate, search_grid

# A pilot fit needs to be only approximate.
MAX_PILOT_STEPS = 300
# The default upper limit of a search over the number of components.
MAX_COMPONENTS = 9


def check_default_prior(
    validated: ValidatedInput, dataset: Dataset, num_components: int, covariance: str
) -> None:
    """Raise `ValueError` if the data cannot determine a default prior for the samplers."""
    validated.check_distinct_rows(num_components)
    if not is_concrete(dataset.is_dependent):
        return
    if np.asarray(dataset.is_constant).all():
        raise ValueError("Every column of x is constant, so there is no variance to sample.")
    if has_too_few_rows(dataset, covariance):
        raise ValueError(
            f"x has {dataset.num_rows} rows, too few to scale a prior for {dataset.dim} correlated "
            'columns: pass prior, or use covariance="diag".'
        )


def fit_pilot(
    dataset: Dataset,
    num_components: int,
    covariance: str,
    mesh: Mesh | None,
    *,
    needs_gradient: bool = False,
) -> Fit:
    """Return a maximum-likelihood fit with a fixed key. Only a converged fit has a gradient."""
    executor = make_executor(dataset.iqr, mesh=mesh, shard="both")
    pilot = run_multistart(
        jax.random.key(0),
        dataset,
        GaussianFamily(covariance),
        num_components,
        ModelConstraints(),
        executor,
        max_steps=DEFAULT_MAX_STEPS if needs_gradient else MAX_PILOT_STEPS,
    )
    if needs_gradient and is_concrete(pilot.converged) and not pilot.converged:
        warn_convergence("The prior's pilot fit did not converge, so its gradient is NaN.")
    return pilot


def fit_best_pilot(validated: ValidatedInput, dataset: Dataset, covariance: str) -> Fit:
    """Return the padded fit with the best BIC over the numbers of components.

    It gives one prior for all of those numbers, without which their evidences are not comparable.
    """
    max_components = validated.count_distinct_rows(MAX_COMPONENTS)
    executor = make_executor(dataset.iqr)
    if is_concrete(dataset):
        with jax.core.eval_context():
            candidates = [(k, covariance) for k in range(1, max_components + 1)]
            results = search_grid(jax.random.key(0), dataset, candidates, executor)
        return results[find_best_candidate(results)].padded_fit

    def fit_active_components(num_active: Array) -> Fit:
        return run_multistart(
            jax.random.key(0),
            dataset,
            GaussianFamily(covariance),
            max_components,
            ModelConstraints(num_active=num_active),
            executor,
            max_steps=MAX_PILOT_STEPS,
        )

    # The grid search runs on the host, so traced data takes a sequential loop instead.
    fits = jax.lax.map(fit_active_components, jnp.arange(1, max_components + 1))
    return tree_index(fits, jnp.lexsort([fits.bic, fits.collapsed.any(1)])[0])


@jax.jit
def derive_hyperparameters(
    model: GaussianMixture,
    is_collapsed: Array,
    column_scales: Array,
    num_rows: Array,
    redundancy: Redundancy | None = None,
) -> NormalParameters:
    """Return the hyperparameters for a fitted `model`, in the columns that `redundancy` retains."""
    if redundancy is not None:
        model = redundancy.marginalize_model(model)
        column_scales = column_scales[redundancy.indices]
    # This is the smallest integer at which the prior mean of a covariance exists.
    dof = model.dim + 2 if model.structure.is_dense else 3
    is_active = model.log_weights > -jnp.inf
    is_valid = is_active & ~is_collapsed
    scale_cholesky = _estimate_scale(model, is_valid, column_scales, num_rows, dof)

    origin = model.locations[model.log_weights.argmax()]
    location = origin + (model.weights[:, None] * (model.locations - origin[None])).sum(0)
    offsets = linalg.matvec(linalg.inverse(scale_cholesky), model.locations - location[None])
    offsets = jnp.clip(offsets, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)
    max_squared_distance = dof * (offsets**2).sum(1).max(where=is_active, initial=0)
    return construct_unchecked(
        NormalParameters,
        location=location,
        mean_precision=1 / (10 + max_squared_distance),
        dof=jnp.asarray(dof, scale_cholesky.dtype),
        scale_cholesky=scale_cholesky,
    )


def _estimate_scale(
    model: GaussianMixture, is_valid: Array, column_scales: Array, num_rows: Array, dof: int
) -> Array:
    """Return the Cholesky factor of `dof` times a weighted harmonic mean of the covariances.

    That mean is the maximum-likelihood scale. If no component is valid, `column_scales` are used.
    """
    fallback = jnp.diag(column_scales)[None]
    factors = jnp.where(is_valid[:, None, None], get_dense_factors(model), fallback)
    weights = jnp.where(is_valid | ~is_valid.any(), model.weights, 0)
    # The lower bound keeps the prior from dominating a narrow component of small weight. It
    # vanishes for a component with too few rows to estimate its covariance.
    counts = weights * num_rows
    min_weights = 0 if model.structure.is_shared else 8 * counts / (counts + 30) ** 2
    precision_weights = jnp.maximum(weights / weights.sum() / dof, min_weights)
    # With the columns reversed, a QR of the stacked inverse factors gives a lower triangle.
    stacked = jnp.sqrt(precision_weights)[:, None, None] * linalg.inverse(factors)
    upper = lapack.qr((stacked.reshape(-1, model.dim) * column_scales[None])[:, ::-1], mode="r")
    lower = (upper * jnp.sign(jnp.diagonal(upper))[:, None])[::-1, ::-1]
    return column_scales[:, None] * linalg.inverse(lower)
