"""A distribution over one response's curves, Gaussian or empirical."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static

# The number of curves behind a simultaneous band, which determines its width to about 1%.
NUM_CURVES = 4000


@pytree
class CurveDistribution:
    """The curves `origin + scale * (mean + factor @ z) @ design`, for standard normal z.

    If `is_sampled`, the columns of `factor` are instead the centered draws, divided by the square
    root of their number.
    """

    origin: DoubleWord
    scale: Array
    mean: Array
    factor: Array
    noise_std: Array
    """In units of `scale`: `(1,)`, or one per draw."""
    basis_means: Array
    """Each basis function's mean over the data."""
    is_sampled: bool = static()

    def transform_normals(self, normals: Array) -> Array:
        """Return one column of centered coefficients for each column of standard `normals`."""
        if not self.is_sampled:
            return self.factor @ normals
        num_draws = self.factor.shape[1]
        indices = jnp.minimum(ndtr(normals[0]) * num_draws, num_draws - 1).astype(int)
        return math.sqrt(num_draws) * self.factor[:, indices]

    def unstandardize_coefficients(self, coefficients: Array, first_basis_size: int) -> DoubleWord:
        """Return coefficients in the data's units, with `origin` added to the first basis."""
        expand = (..., *(None,) * (coefficients.ndim - self.scale.ndim))
        is_first = jnp.arange(coefficients.shape[-1]) < first_basis_size
        is_first = lax.broadcast_to_rank(is_first, coefficients.ndim)
        origin = jax.tree.map(lambda word: jnp.where(is_first, word[expand], 0), self.origin)
        return origin + self.scale[expand] * coefficients


def compute_basis_means(gram: Array, first_basis_size: int) -> Array:
    """Return each function's mean over the data, given that the first basis sums to one."""
    first = slice(first_basis_size)
    return gram[:, first].sum(1) / gram[first, first].sum()


@functools.partial(jax.jit, static_argnames=("start", "stop"))
def extract_term(distribution: CurveDistribution, start: int, stop: int) -> CurveDistribution:
    """Return the marginal of the functions from `start` to `stop`, centered over the data."""
    mean, factor = distribution.mean[..., start:stop], distribution.factor[..., start:stop, :]
    basis_means = distribution.basis_means[..., start:stop]
    return replace(
        distribution,
        origin=jax.tree.map(jnp.zeros_like, distribution.origin),
        mean=mean - (basis_means * mean).sum(-1, keepdims=True),
        factor=factor - (basis_means[..., None] * factor).sum(-2, keepdims=True),
        basis_means=basis_means,
    )
