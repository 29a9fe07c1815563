"""The conjugate family for a Gaussian with unknown mean and covariance."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.data.origin import compute_origin_and_range
from jaxstat._core.execution import RowPartition, reduce_rows
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics import linalg, variates
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.special import compute_student_t_log_density, log_rising_factorial
from jaxstat._core.pytree import (
    InputSchemaMixin,
    construct_unchecked,
    format_repr,
    pytree,
    tree_index,
)
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_unbatched, require_key, validate_integer
from jaxstat._core.validation.arrays import (
    check_values,
    validate_data,
    validate_hyperparameter,
    validate_mean_and_matrix,
)
from jaxstat._core.validation.input_schema import match_input, remove_schema, update_schema
from jaxstat.conjugate._normal_inverse_wishart_update import (
    Moments,
    NormalPrior,
    WhiteningTransform,
    sample_parameters,
    update_posterior,
)

BLOCK_ROWS = 4096
# Each pass whitens by the posterior of the previous one, which resolves ill-conditioned data.
NUM_PASSES = 3
# A smaller change in the log determinant is computed from its series, to avoid cancellation.
MAX_SERIES_LOG_RATIO = 0.005


@pytree
class NormalParameters(InputSchemaMixin):
    """The hyperparameters of a normal-inverse-Wishart distribution."""

    location: DoubleWord
    mean_precision: Array
    dof: Array
    scale_cholesky: Array

    def __init__(
        self, mean: ArrayLike, mean_precision: ArrayLike, dof: ArrayLike, scale: ArrayLike
    ) -> None:
        mean, scale = validate_mean_and_matrix(mean, "scale", scale)
        vars(self).update(
            location=DoubleWord.split(mean).with_low_part(),
            mean_precision=validate_hyperparameter("mean_precision", mean_precision),
            dof=validate_hyperparameter("dof", dof),
            scale_cholesky=linalg.validate_and_factorize("scale", scale),
        )

    @property
    def mean(self) -> HostOrDeviceArray:
        """The location of μ, `(D,)`."""
        std = linalg.diagonal(self.scale_cholesky) / jnp.sqrt(1 + self.dof)[..., None]
        return self.location.export(std)

    @property
    def scale(self) -> HostOrDeviceArray:
        """The scale matrix of Σ, `(D, D)`."""
        return linalg.export_covariance(self.scale_cholesky)

    def _get_input_scales(self) -> tuple[np.ndarray, np.ndarray]:
        std = np.diagonal(np.asarray(self.scale_cholesky)) / np.sqrt(np.asarray(self.dof))
        return np.asarray(self.location.high), std

    def check_dof(self, name: str) -> None:
        """Raise `ValueError`, citing `name`, if `dof` makes the inverse-Wishart improper."""
        bound = len(self.scale_cholesky) - 1
        check_values(name, self.dof, lambda dof: dof > bound, f"above D - 1 = {bound}")


@pytree
class NormalInverseWishart(NormalParameters):
    """Σ ~ InverseWishart(dof, scale) and μ ~ N(mean, Σ / mean_precision), for rows ~ N(μ, Σ).

    Args:
        mean: `(D,)`, or a scalar for one column.
        mean_precision: the prior sample size of `mean`.
        dof: the degrees of freedom, above D - 1.
        scale: `(D, D)` and positive definite, or a scalar for that multiple of the identity.

    Raises:
        ValueError: if a hyperparameter is invalid. The methods raise it for data that is not
            finite or does not have D columns.
    """

    _public_fields = "mean", "mean_precision", "dof", "scale"

    def __init__(
        self, mean: ArrayLike, mean_precision: ArrayLike, dof: ArrayLike, scale: ArrayLike
    ) -> None:
        super().__init__(mean, mean_precision, dof, scale)
        self.check_dof("dof")

    def update(
        self, data: DataLike, *, sample_weight: DataLike | None = None
    ) -> "NormalInverseWishart":
        """Return the posterior.

        Args:
            data: `(N, D)` rows, or `(N,)` for one column.
            sample_weight: `(N,)` frequency weights.
        """
        rows, weights = self._validate_rows("data", data, sample_weight)
        posterior, _ = _compute_posterior(remove_schema(self), rows, weights)
        return update_schema(posterior, self, data)

    def log_predictive(self, new: DataLike) -> Array:
        """Return the log predictive density, a Student t, of each row of `new` separately."""
        rows, _ = self._validate_rows("new", new, None)
        return _compute_log_predictive(self, rows)

    def log_evidence(self, data: DataLike, *, sample_weight: DataLike | None = None) -> Array:
        """Return the joint log marginal density of the rows, given as for `update`."""
        _, log_evidence = _compute_posterior(
            self, *self._validate_rows("data", data, sample_weight)
        )
        return log_evidence

    @require_key
    def sample(self, key: Array, num_samples: int) -> tuple[HostOrDeviceArray, HostOrDeviceArray]:
        """Return draws of μ, `(num_samples, D)`, and of Σ, `(num_samples, D, D)`."""
        check_unbatched(self, self.dof.shape)
        num_samples = validate_integer("num_samples", num_samples)
        required_bytes = 16 * num_samples * self.scale_cholesky.size * get_float_dtype().itemsize
        check_device_memory(required_bytes, f"{num_samples:,} samples", "Lower num_samples.", self)
        means, cholesky_factors = _sample_means_and_factors(key, self, num_samples)
        std = linalg.diagonal(cholesky_factors) / jnp.sqrt(1 + self.mean_precision)
        return means.export(std), linalg.export_covariance(cholesky_factors)

    def __repr__(self) -> str:
        return format_repr(self, *self._public_fields)

    def _validate_rows(
        self, name: str, data: DataLike, sample_weight: DataLike | None
    ) -> tuple[DoubleWord, HostOrDeviceArray | None]:
        check_unbatched(self, self.dof.shape)
        matched, dim = match_input(data, self, name=name), len(self.scale_cholesky)
        rows, weights = validate_data(
            matched, sample_weight, name, allow_none_used=True, allow_scalar=True
        )
        if rows.shape[1] != dim:
            raise ValueError(f"{name} has shape {np.shape(data)}, but must be (rows, {dim}).")
        return DoubleWord.split(rows), weights


class _PassResult(NamedTuple):
    locations: DoubleWord
    scale_cholesky: Array
    moments: Moments


def _compute_moments(
    transform: WhiteningTransform, rows: DoubleWord, weights: Array | None
) -> Moments:
    """Return the moments of `(D, N)` rows, for one Gaussian."""

    def sum_block(index: Array, rows: DoubleWord, weights: Array) -> tuple[Array, Array, Array]:
        whitened = linalg.multiply(transform.whitening[0], rows - transform.locations[0][:, None])
        weighted = whitened * weights[None]
        return weights.sum(), weighted.sum(1), linalg.dot(weighted, whitened.T)

    source = RowPartition(rows, weights=weights)
    sums = reduce_rows(sum_block, source, min(BLOCK_ROWS, source.num_rows))
    counts, first_moment, second_moment = (value.rounded()[None] for value in sums)
    return Moments(counts, first_moment, second_moment, transform)


@jax.jit
def _compute_posterior(
    prior: NormalInverseWishart, rows: DoubleWord, weights: Array | None
) -> tuple[NormalInverseWishart, Array]:
    """Return the posterior and the log evidence."""
    dim = len(prior.scale_cholesky)
    weights = None if weights is None else weights.astype(get_float_dtype())
    rows, origin, max_distance = compute_origin_and_range(
        jax.tree.map(jnp.transpose, rows), weights
    )
    batched_prior = NormalPrior(
        prior.location[None], prior.mean_precision[None], prior.scale_cholesky[None]
    )

    def run_pass(transform: WhiteningTransform, _: None) -> tuple[WhiteningTransform, _PassResult]:
        moments = _compute_moments(lax.stop_gradient(transform), rows, weights)
        locations, scale_cholesky = update_posterior(batched_prior, moments)
        mean = moments.transform.unwhiten_points(moments.compute_mean_and_scatter()[0])
        next_transform = WhiteningTransform.from_cholesky(mean, scale_cholesky)
        return next_transform, _PassResult(locations, scale_cholesky, moments)

    initial_factor = jnp.diag(
        jnp.maximum(max_distance, linalg.compute_marginal_std(prior.scale_cholesky))
    )
    transform = WhiteningTransform.from_cholesky(origin[None], initial_factor[None])
    result = tree_index(lax.scan(run_pass, transform, length=NUM_PASSES)[1], -1)
    total_weight = result.moments.counts[0]
    posterior = construct_unchecked(
        NormalInverseWishart,
        location=result.locations[0],
        mean_precision=prior.mean_precision + total_weight,
        dof=prior.dof + total_weight,
        scale_cholesky=result.scale_cholesky[0],
    )
    log_determinant = linalg.log_determinant(posterior.scale_cholesky, dim)
    log_evidence = (
        log_rising_factorial((prior.dof - jnp.arange(dim)) / 2, total_weight / 2).sum()
        - total_weight * (dim * math.log(math.pi) / 2 + log_determinant)
        - prior.dof * _compute_log_determinant_ratio(prior, posterior, result.moments)
        - dim * jnp.log1p(total_weight / prior.mean_precision) / 2
    )
    return posterior, log_evidence


def _compute_log_determinant_ratio(
    prior: NormalInverseWishart, posterior: NormalInverseWishart, moments: Moments
) -> Array:
    """Return the log of the posterior's over the prior's determinant of `scale_cholesky`."""
    ratios = linalg.diagonal(posterior.scale_cholesky) / linalg.diagonal(prior.scale_cholesky)
    log_ratio = jnp.log(ratios).sum()
    use_series = log_ratio < MAX_SERIES_LOG_RATIO

    mean, scatter = moments.compute_mean_and_scatter()
    offset = moments.transform.whiten_points(prior.location[None]) - mean
    weight = moments.counts * prior.mean_precision / (moments.counts + prior.mean_precision)
    increment = (scatter + weight[0] * linalg.outer(offset, offset, scatter))[0]
    to_prior = linalg.dot(
        linalg.inverse(prior.scale_cholesky), moments.transform.cholesky_factors[0]
    )
    increment = jnp.where(use_series, linalg.dot(linalg.dot(to_prior, increment), to_prior.T), 0)
    squared = linalg.dot(increment, increment)
    series = jnp.trace(increment - squared / 2 + linalg.dot(squared, increment) / 3) / 2
    return jnp.where(use_series, series, log_ratio)


@jax.jit
def _compute_log_predictive(distribution: NormalInverseWishart, rows: DoubleWord) -> Array:
    dim = len(distribution.scale_cholesky)
    factor = distribution.scale_cholesky * jnp.sqrt(1 + 1 / distribution.mean_precision)
    whitened = linalg.multiply(linalg.inverse(factor), (rows - distribution.location[None]).T)
    log_density = compute_student_t_log_density(
        (whitened**2).sum(0), distribution.dof - dim + 1, dim
    )
    return log_density - linalg.log_determinant(factor, dim)


@functools.partial(jax.jit, static_argnames="num_samples")
def _sample_means_and_factors(
    key: Array, distribution: NormalInverseWishart, num_samples: int
) -> tuple[DoubleWord, Array]:
    gamma_key, normal_key = jax.random.split(key)
    batch = jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (num_samples, *leaf.shape)), distribution
    )
    shapes = variates.compute_bartlett_shapes(batch.dof, batch.scale_cholesky)
    _, log_gammas = variates.gamma(gamma_key, shapes)
    return sample_parameters(
        normal_key, batch.location, batch.mean_precision, batch.scale_cholesky, log_gammas
    )
