"""Differences of log-gamma functions, in forms that do not cancel for large arguments."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln


def compute_stirling_remainder(a: Array) -> Array:
    """`a log a - a - log Γ(a)`."""
    large = jnp.maximum(a, 20)
    inverse_square = large**-2
    correction = (
        1 - inverse_square * (1 / 30 - inverse_square * (1 / 105 - inverse_square / 140))
    ) / (12 * large)
    series = jnp.log(large / (2 * math.pi)) / 2 - correction
    return jnp.where(a < 20, a * jnp.log(a) - a - gammaln(a), series)


def log_rising_factorial(a: Array, n: Array | float) -> Array:
    """`log Γ(a + n) - log Γ(a)`."""
    return (
        n * (jnp.log(a + n) - 1)
        + a * jnp.log1p(n / a)
        - compute_stirling_remainder(a + n)
        + compute_stirling_remainder(a)
    )


def compute_student_t_log_density(squared_distance: Array, dof: Array, dim: int) -> Array:
    """Student's t log density at a squared distance, where `dof` times its shape is I."""
    log_normalizer = log_rising_factorial(dof / 2, dim / 2) - dim * math.log(math.pi) / 2
    return log_normalizer - (dof + dim) / 2 * jnp.log1p(squared_distance)
