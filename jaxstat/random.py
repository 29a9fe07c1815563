"""Fast random variates, for the library's samplers and for users' own conditionals.

None has a data-dependent loop, so thousands of chains under `vmap` take the same time. `shape` is
the batch shape of the result, as in `jax.random`.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.numerics import linalg, variates
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike
from jaxstat._core.validation.arguments import require_key
from jaxstat._core.validation.arrays import check_values, validate_float_array, validate_positive

__all__ = ["categorical", "dirichlet", "gamma", "inverse_wishart", "log_gamma"]

Shape = int | Sequence[int] | None


@require_key
def gamma(key: Array, a: ArrayLike, shape: Shape = None) -> Array:
    """Draw from Gamma(a, 1).

    Args:
        a: positive shapes. Below 0.1 a draw can underflow to zero; see `log_gamma`.
        shape: the batch shape of the result; by default that of `a`.

    Returns:
        An array of `shape`, with unbiased derivatives by `a`.

    Raises:
        ValueError: if `a` is not positive, or does not broadcast to `shape`.
    """
    a = validate_positive("a", a)
    return _sample_gamma(key, a, _validate_shape(shape, a.shape))[0]


@require_key
def log_gamma(key: Array, a: ArrayLike, shape: Shape = None) -> Array:
    """Draw the logarithm of a Gamma(a, 1) variate, which stays finite for tiny `a`.

    The arguments, the result's shape and the errors are those of `gamma`.
    """
    a = validate_positive("a", a)
    return _sample_gamma(key, a, _validate_shape(shape, a.shape))[1]


@require_key
def dirichlet(key: Array, alpha: ArrayLike, shape: Shape = None) -> Array:
    """Draw from Dirichlet(alpha).

    Args:
        alpha: positive concentrations, with the K categories on the last axis.
        shape: the batch shape of the result; by default that of `alpha`.

    Returns:
        Probabilities, `(*shape, K)`.

    Raises:
        ValueError: if `alpha` is a scalar or is not positive, or does not broadcast to `shape`.
    """
    alpha = validate_positive("alpha", alpha)
    if alpha.ndim == 0:
        raise ValueError("alpha must have one entry per category, but is a single number.")
    batch_shape = _validate_shape(shape, alpha.shape[:-1])
    return jax.nn.softmax(_sample_gamma(key, alpha, batch_shape + alpha.shape[-1:])[1])


@require_key
def categorical(key: Array, logits: ArrayLike, axis: int = -1, shape: Shape = None) -> Array:
    """Draw category indices.

    Args:
        logits: unnormalized log probabilities, finite or -inf.
        axis: the axis of the categories.
        shape: the batch shape of the result; by default that of `logits`.

    Returns:
        Integers of `shape`.

    Raises:
        ValueError: if a distribution has no finite logit, or one that is NaN or +inf.
    """
    logits = validate_float_array("logits", logits)
    if logits.ndim == 0 or logits.shape[axis] == 0:
        raise ValueError(f"logits must have one entry per category, but has shape {logits.shape}.")
    check_values("logits", logits, lambda a: a < np.inf, "finite or -inf")
    check_values(
        "logits",
        logits,
        lambda a: np.isfinite(a).any(axis, keepdims=True),
        "finite for at least one category",
    )
    if isinstance(logits, np.ndarray):
        logits = logits - logits.max(axis, keepdims=True)
    batch_shape = tuple(map(int, np.delete(logits.shape, axis)))
    return _sample_categorical(key, logits, axis, _validate_shape(shape, batch_shape))


@require_key
def inverse_wishart(key: Array, dof: ArrayLike, scale: ArrayLike, shape: Shape = None) -> Array:
    """Draw covariance matrices whose mean is `scale / (dof - D - 1)`.

    Args:
        dof: the degrees of freedom, above D - 1.
        scale: positive definite matrices, `(..., D, D)`.
        shape: the batch shape of the result; by default that of the parameters.

    Returns:
        Matrices, `(*shape, D, D)`.

    Raises:
        ValueError: if `dof` is too small, or `scale` is not symmetric and positive definite.
    """
    dof, scale = validate_positive("dof", dof), validate_float_array("scale", scale)
    if scale.ndim < 2 or scale.shape[-1] != scale.shape[-2]:
        raise ValueError(f"scale must be a square matrix, but has shape {scale.shape}.")
    dim = scale.shape[-1]
    check_values("dof", dof, lambda d: d > dim - 1, f"above D - 1 = {dim - 1}")
    batch_shape = _validate_shape(shape, np.broadcast_shapes(dof.shape, scale.shape[:-2]))
    return _sample_inverse_wishart(
        key, dof, linalg.validate_and_factorize("scale", scale), batch_shape
    )


def _validate_shape(shape: Shape, parameter_shape: tuple[int, ...]) -> tuple[int, ...]:
    if shape is None:
        return parameter_shape
    batch_shape = np.broadcast_shapes(shape)
    pairs = zip(parameter_shape[::-1], batch_shape[::-1], strict=False)
    if len(parameter_shape) > len(batch_shape) or any(
        size not in (1, expected) for size, expected in pairs
    ):
        raise ValueError(
            f"shape {batch_shape} must end in the parameters' batch shape, {parameter_shape}."
        )
    return batch_shape


@functools.partial(jax.jit, static_argnames="shape")
def _sample_gamma(key: Array, a: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    return variates.gamma(key, jnp.broadcast_to(a.astype(get_float_dtype()), shape))


@functools.partial(jax.jit, static_argnames=("axis", "shape"))
def _sample_categorical(key: Array, logits: Array, axis: int, shape: tuple[int, ...]) -> Array:
    masses = jnp.moveaxis(jnp.exp(logits - logits.max(axis, keepdims=True)), axis, 0)
    masses = jnp.expand_dims(masses, tuple(range(1, len(shape) + 2 - masses.ndim)))
    masses = jnp.broadcast_to(masses, (len(masses), *shape))
    return variates.sample_categorical(masses, jax.random.uniform(key, shape, masses.dtype))


@functools.partial(jax.jit, static_argnames="shape")
def _sample_inverse_wishart(
    key: Array, dof: Array, scale_cholesky: Array, shape: tuple[int, ...]
) -> Array:
    gamma_key, normal_key = jax.random.split(key)
    scale_cholesky = jnp.broadcast_to(scale_cholesky, shape + scale_cholesky.shape[-2:])
    shapes = variates.compute_bartlett_shapes(
        jnp.broadcast_to(dof.astype(scale_cholesky.dtype), shape), scale_cholesky
    )
    normals = jax.random.normal(normal_key, scale_cholesky.shape, scale_cholesky.dtype)
    log_gammas = variates.gamma(gamma_key, shapes)[1]
    return linalg.compute_gram_matrix(
        variates.build_inverse_wishart_factor(scale_cholesky, log_gammas, normals)
    )
