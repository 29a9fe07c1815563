"""Bootstrap estimates of bias, standard error and confidence limits from replicates."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Float, Int

from jaxstat._core.numerics.sorting import interpolate_linear, sort

IntervalMethod = Literal["bca", "percentile", "basic"]
# A replicate within this many machine epsilons of the estimate is tied with it.
TIE_TOLERANCE = 4


class _ScaledDifferences(NamedTuple):
    values: Array
    """In [-1, 1], so that their powers do not overflow; 0 where the difference is not finite."""
    is_finite: Array
    scale: Array


def _scale_differences(differences: Array) -> _ScaledDifferences:
    is_finite = jnp.isfinite(differences)
    differences = jnp.where(is_finite, differences, 0)
    scale = jax.lax.stop_gradient(jnp.abs(differences).max(0))
    scale = jnp.where(scale > 0, scale, 1)
    return _ScaledDifferences(differences / scale[None], is_finite, scale)


def _center_replicates(estimate: Array, replicates: Array) -> tuple[_ScaledDifferences, Array]:
    origin = jnp.where(jnp.isfinite(estimate), estimate, 0)
    return _scale_differences(replicates - origin[None]), origin


def compute_bias(
    estimate: Float[Array, "*shape"], replicates: Float[Array, "resamples *shape"]
) -> Float[Array, "*shape"]:
    """Return the mean of the finite replicates minus the estimate."""
    (values, is_finite, scale), origin = _center_replicates(estimate, replicates)
    return scale * values.mean(0, where=is_finite) + (origin - estimate)


def compute_std(
    estimate: Float[Array, "*shape"], replicates: Float[Array, "resamples *shape"]
) -> Float[Array, "*shape"]:
    """Return the standard deviation of the finite replicates."""
    (values, is_finite, scale), _ = _center_replicates(estimate, replicates)
    variance = values.var(0, ddof=1, where=is_finite)
    # The square root has no derivative at zero.
    return scale * jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def compute_acceleration(
    estimate: Float[Array, "*shape"],
    jackknife_estimates: Float[Array, "groups *shape"],
    strata: Int[Array, " groups"] | None,
    replaces_rows: bool,
) -> Float[Array, "*shape"]:
    """Return a sixth of the skewness of the jackknife's influence values (Efron, 1987).

    Args:
        replaces_rows: whether the jackknife replaced rows. Deleting one of n rows changes an
            estimate n / (n - 1) times as much.
    """
    differences, is_finite, _ = _scale_differences(estimate[None] - jackknife_estimates)
    strata = jnp.zeros(len(differences), int) if strata is None else strata
    stratum_sums, stratum_sizes = (
        jax.ops.segment_sum(values, strata, len(differences))[strata]
        for values in (differences, is_finite.astype(differences.dtype))
    )
    stratum_sizes = jnp.maximum(stratum_sizes, 1)
    centered = differences - stratum_sums / stratum_sizes
    influence = jnp.where(is_finite, centered * (1 if replaces_rows else 1 - 1 / stratum_sizes), 0)
    sum_of_squares = (influence**2).sum(0)
    return (influence**3).sum(0) / (6 * jnp.where(sum_of_squares > 1e-20, sum_of_squares, 1) ** 1.5)


class ConfidenceLimits(NamedTuple):
    lower: Array
    upper: Array
    is_one_sided: Array
    """Whether the replicates vary, and all are on one side of the estimate."""


def compute_confidence_limits(
    estimate: Float[Array, ""],
    replicates: Float[Array, " resamples"],
    acceleration: Float[Array, ""],
    *,
    variance_ratio: Array,
    tail_probability: Array,
    method: IntervalMethod,
) -> ConfidenceLimits:
    """Return the limits of one scalar, ignoring NaN replicates."""
    is_valid = ~jnp.isnan(replicates)
    num_valid = is_valid.sum()
    levels = jnp.stack([tail_probability, 1 - tail_probability]).astype(replicates.dtype)
    tolerance = TIE_TOLERANCE * jnp.finfo(replicates.dtype).eps * jnp.abs(jnp.nan_to_num(estimate))
    num_below = (replicates < estimate - tolerance).sum()
    num_above = (replicates > estimate + tolerance).sum()
    sorted_replicates = _sort_differentiably(jnp.where(is_valid, replicates, jnp.inf))
    if method == "bca":
        # Ties count half on each side.
        doubled_rank = jnp.clip(num_valid + num_below - num_above, 1, 2 * num_valid - 1)
        bias_correction = ndtri(doubled_rank / (2 * num_valid))
        z = bias_correction + ndtri(levels[0]) * jnp.array([1, -1])
        levels = ndtr(bias_correction + z / jnp.maximum(1 - acceleration * z, 1e-3))
    positions = levels * (num_valid - 1)
    ranks = jnp.floor(positions).astype(int)
    limits = interpolate_linear(
        sorted_replicates[ranks],
        sorted_replicates[jnp.minimum(ranks + 1, num_valid - 1)],
        positions % 1,
    )
    rescaled_limits = estimate + jnp.sqrt(variance_ratio) * (limits - estimate)
    limits = jnp.where(variance_ratio == 1, limits, rescaled_limits)
    if method == "basic":
        limits = estimate - (limits[::-1] - estimate)
    is_undefined = (num_valid == 0) | (jnp.isnan(estimate) & (method == "bca"))
    lower, upper = jnp.where(is_undefined, jnp.nan, limits)
    is_varying = sorted_replicates[0] < sorted_replicates[num_valid - 1]
    is_one_sided = is_varying & (jnp.maximum(num_below, num_above) == num_valid)
    return ConfidenceLimits(lower, upper, is_one_sided)


@jax.custom_jvp
def _sort_differentiably(values: Array) -> Array:
    """The fast sort works on integer keys, which have no derivative."""
    return sort(values)


_sort_differentiably.defjvp(lambda primals, tangents: jax.jvp(jnp.sort, primals, tangents))
