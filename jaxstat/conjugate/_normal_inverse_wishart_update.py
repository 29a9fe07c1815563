"""The normal-inverse-Wishart update and sampler, for K Gaussians at once.

`NormalInverseWishart` is the case K = 1, and a mixture adds weights and shared covariances.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import linalg, variates
from jaxstat._core.numerics.batch_sizes import round_up_to_simd_width
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.pytree import pytree, tree_where


@pytree
class WhiteningTransform:
    """For each Gaussian, an affine map to coordinates in which its moments do not cancel."""

    locations: DoubleWord
    cholesky_factors: Array
    whitening: Array
    """The inverse of `cholesky_factors`."""

    @classmethod
    def from_cholesky(cls, locations: DoubleWord, cholesky_factors: Array) -> "WhiteningTransform":
        """Return the transform that makes these Gaussians standard normal."""
        return cls(locations, cholesky_factors, linalg.inverse(cholesky_factors))

    def whiten_points(self, points: DoubleWord) -> Array:
        """Map `(K, D)` points to whitened coordinates."""
        return linalg.matvec(self.whitening, points - self.locations)

    def unwhiten_points(self, coordinates: Array) -> DoubleWord:
        """Map `(K, D)` whitened coordinates back to points."""
        return self.locations + linalg.matvec(self.cholesky_factors, coordinates)


@pytree
class Moments:
    """Each Gaussian's total weight and weighted sums of z and zzᵀ, for rows z under `transform`."""

    counts: Array
    """`(K,)`."""
    first_moment: Array
    second_moment: Array
    transform: WhiteningTransform

    def compute_mean_and_scatter(self) -> tuple[Array, Array]:
        """Return the mean and the scatter matrix about it, in whitened coordinates."""
        counts = self.counts[:, None]
        # Far enough above underflow that the gradient of the quotient stays finite too.
        is_nonempty = counts > jnp.finfo(counts.dtype).tiny ** 0.5
        mean = jnp.where(is_nonempty, self.first_moment / jnp.where(is_nonempty, counts, 1), 0)
        return mean, self.second_moment - linalg.outer(self.first_moment, mean, self.second_moment)


class NormalPrior(NamedTuple):
    """The hyperparameters that `update_posterior` reads, with a first axis for the Gaussians."""

    locations: DoubleWord
    mean_precision: Array
    scale_cholesky: Array


def update_posterior(
    prior: NormalPrior | None,
    moments: Moments,
    pool: Callable[[Array], Array] = lambda values: values,
    min_diagonal: Array | None = None,
    factorize: Callable[[Array, Array], Array] = linalg.cholesky,
) -> tuple[DoubleWord, Array]:
    """Return the posterior's locations and the Cholesky factors of its scale matrices.

    Args:
        prior: None for a flat prior.
        moments: the sufficient statistics.
        pool: sums `(K, D, ·)` terms over the Gaussians and columns that share a variance.
        min_diagonal: a lower bound on the diagonal of each Cholesky factor.
        factorize: `linalg.cholesky`, or a function with its signature.
    """
    counts, transform = moments.counts, moments.transform
    mean, scatter = moments.compute_mean_and_scatter()
    if prior is None:
        scale = pool(scatter)
    else:
        shrinkage = (prior.mean_precision / (prior.mean_precision + counts))[:, None]
        offset = jnp.clip(
            transform.whiten_points(prior.locations) - mean,
            -MAX_WHITENED_DISTANCE,
            MAX_WHITENED_DISTANCE,
        )
        mean += shrinkage * offset
        scatter += linalg.outer(counts[:, None] * shrinkage * offset, offset, scatter)
        prior_factor = linalg.multiply(transform.whitening, prior.scale_cholesky)
        prior_factor = jnp.clip(prior_factor, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)
        scale = pool(scatter) + linalg.compute_gram_matrix(prior_factor)

    # A pivot below the rounding error of the sums is meaningless, and could be negative.
    float_info = jnp.finfo(scale.dtype)
    magnitude = jnp.maximum(linalg.diagonal(pool(moments.second_moment)), linalg.diagonal(scale))
    min_pivots = jnp.maximum(2 * float_info.eps * magnitude, float_info.tiny / float_info.eps)
    if min_diagonal is not None:
        whitened_bound = min_diagonal / linalg.diagonal(transform.cholesky_factors)
        min_pivots = jnp.maximum(
            min_pivots, jnp.minimum(whitened_bound, MAX_WHITENED_DISTANCE) ** 2
        )
    locations = transform.unwhiten_points(mean)
    scale_cholesky = linalg.multiply(transform.cholesky_factors, factorize(scale, min_pivots))
    if prior is None:
        return locations, scale_cholesky
    # An empty component's transform is a draw from the prior and can be ill-conditioned.
    has_rows = pool(counts[:, None, None])[:, 0, 0] > 0
    return (
        tree_where(counts > 0, locations, prior.locations),
        tree_where(has_rows, scale_cholesky, prior.scale_cholesky),
    )


def sample_parameters(
    key: Array,
    locations: DoubleWord,
    mean_precision: Array,
    scale_cholesky: Array,
    log_gammas: Array,
) -> tuple[DoubleWord, Array]:
    """Return draws of the means and of the covariances' Cholesky factors.

    `log_gammas` are the logarithms of gamma draws with the shapes of Bartlett's decomposition.
    """
    num_means = locations.high.size
    num_entries = 0 if linalg.is_diagonal(scale_cholesky) else scale_cholesky.size
    normals = jax.random.normal(
        key, (round_up_to_simd_width(num_means + num_entries),), scale_cholesky.dtype
    )
    offsets, triangles, _ = jnp.split(normals, [num_means, num_means + num_entries])
    triangles = triangles.reshape(scale_cholesky.shape) if num_entries else triangles
    cholesky_factors = variates.build_inverse_wishart_factor(scale_cholesky, log_gammas, triangles)
    offsets = offsets.reshape(locations.high.shape) / jnp.sqrt(mean_precision)[:, None]
    return locations + linalg.matvec(cholesky_factors, offsets), cholesky_factors
