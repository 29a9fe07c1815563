"""The `fixed` argument, and the update of a Gaussian mixture's other parameters given it."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.conjugate import Conditional, compute_posterior
from jaxstat.mixture._gaussian.conversion import validate_model
from jaxstat.mixture._gaussian.covariance_structures import PARAMETER_NAMES, get_structure
from jaxstat.mixture._gaussian.density import clip_whitened
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._model.constraints import FixedParameters
from jaxstat.mixture._model.expectation import compute_expected_statistics
from jaxstat.mixture._model.matching import solve_assignment
from jaxstat.mixture._model.ordering import permute_components


def validate_fixed(
    fixed: str | Iterable[str] | Mapping[str, ArrayLike] | None,
    start: GaussianMixture | None,
    covariance: str,
    num_components: int,
    dim: int,
) -> FixedParameters[GaussianMixture] | None:
    """Convert `fixed`: names of parameters of `start`, or a dict of their values."""
    names = () if fixed is None else (fixed,) if isinstance(fixed, str) else tuple(fixed)
    for name in names:
        check_option("fixed", name, PARAMETER_NAMES)
    if not names:
        return None
    if isinstance(fixed, Mapping):
        start = _build_model(fixed, covariance, num_components, dim)
    elif start is None:
        raise ValueError(f"With no start, fixed must give the values: {{{names[0]!r}: ...}}.")
    model = validate_model("fixed", start, covariance, dim)
    return FixedParameters(model, tuple(sorted(set(names))))


def _build_model(
    fixed: Mapping[str, ArrayLike], covariance: str, num_components: int, dim: int
) -> GaussianMixture:
    """Return a mixture with the `fixed` values, and placeholders for the other parameters."""
    values: dict[str, HostOrDeviceArray] = {
        "weights": np.full(num_components, 1 / num_components),
        "means": np.zeros((num_components, dim)),
        "covariances": np.tile(np.eye(dim), (num_components, 1, 1)),
    }
    is_shared = get_structure(covariance).is_shared
    for name in fixed:
        value, shape = validate_float_array(f"fixed[{name!r}]", fixed[name]), values[name].shape
        if name == "covariances" and is_shared and value.shape == shape[1:]:
            value = value[None].repeat(num_components, 0)
        if value.shape != shape and not (dim == 1 and value.shape in (shape[:1], shape[:2])):
            raise ValueError(f"fixed[{name!r}] has shape {value.shape}, but must have {shape}.")
        values[name] = value
    model = GaussianMixture(**values)
    converted = validate_model("fixed", model, covariance, dim)
    if is_concrete(model, converted):
        covariances = np.asarray(model.covariances)
        marginal_std = np.sqrt(np.diagonal(covariances, 0, 1, 2))
        tolerances = 1e-3 * marginal_std[:, None] * marginal_std[..., None]
        if (np.abs(np.asarray(converted.covariances) - covariances) > tolerances).any():
            raise ValueError(f"fixed['covariances'] are not of the type {covariance!r}.")
    return model


def condition_on_fixed(posterior: Conditional, fixed: FixedParameters) -> Conditional:
    """Count each fixed mean as one more observation of its covariance."""
    if "means" not in fixed.names:
        return posterior
    structure, scale_cholesky = get_structure(posterior.covariance), posterior.scale_cholesky
    whitening = linalg.inverse(scale_cholesky)
    offsets = linalg.matvec(whitening, fixed.model.locations - posterior.locations)
    offsets = clip_whitened(offsets * jnp.sqrt(posterior.mean_precision)[:, None])
    scale = structure.pool(linalg.outer(offsets, offsets, scale_cholesky))
    scale += linalg.get_diagonal_mask(scale)
    factors = linalg.cholesky(scale, jnp.ones_like(linalg.diagonal(scale)))
    extra_dof = structure.pool_counts(jnp.ones_like(offsets[:, 0]), offsets.shape[1])
    scale_cholesky = linalg.multiply(scale_cholesky, factors)
    return replace(posterior, scale_cholesky=scale_cholesky, dof=posterior.dof + extra_dof)


def sample_given_fixed(
    key: Array, posterior: Conditional, fixed: FixedParameters
) -> GaussianMixture:
    """Sample the parameters that are not fixed; the others have arbitrary values."""
    model = condition_on_fixed(posterior, fixed).sample(key)
    if "covariances" not in fixed.names:
        return model
    whitening = linalg.inverse(model.cholesky_factors)
    whitened = linalg.matvec(whitening, model.locations - posterior.locations)
    offsets = linalg.matvec(fixed.model.cholesky_factors, whitened)
    return replace(model, locations=posterior.locations + offsets)


def align_starts(
    starts: GaussianMixture, dataset: Dataset, fixed: FixedParameters
) -> GaussianMixture:
    """Permute each start so that its clusters match the fixed weights or covariances."""
    if "means" in fixed.names:
        return starts
    num_components, dim = starts.num_components, dataset.dim
    classes = dataset.get_exchangeability_classes(jnp.zeros(num_components))

    def align_start(start: GaussianMixture) -> GaussianMixture:
        statistics, _ = compute_expected_statistics(start, dataset)
        estimate = compute_posterior(None, statistics).mode()  # type: ignore[arg-type]
        costs = jnp.zeros((num_components, num_components))
        if "weights" in fixed.names:
            costs -= clip_whitened(fixed.model.log_weights)[:, None]
        if "covariances" in fixed.names:
            factors = fixed.model.cholesky_factors
            whitening = linalg.inverse(factors)[:, None]
            ratios = linalg.multiply(whitening, estimate.cholesky_factors[None])
            traces = (clip_whitened(ratios) ** 2).sum((2, 3)) * (dim // ratios.shape[2])
            costs += traces / 2 + linalg.log_determinant(factors, dim)[:, None]
        is_allowed = classes[:, None] == classes[None]
        costs = jnp.where(is_allowed, costs * estimate.weights[None], jnp.inf)
        return permute_components(start, solve_assignment(costs, estimate.log_weights))

    return lax.map(align_start, starts)  # One at a time, to bound the memory of the E-steps.
