"""Rows with missing values, under each component.

Whitened by a component, a row is standard normal, and each missing column leaves one direction
undetermined. Projecting those directions out gives the row's conditional mean, and along them it
stays standard normal. That holds for any pattern, at a cost that grows with the number missing.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import linalg, variates
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat._core.tracing import get_device


@dataclasses.dataclass(frozen=True)
class ImputedRows:
    """The conditional distribution of each row under each component, in whitened coordinates."""

    whitened: Array
    """`(K, D, N)`: the conditional means."""
    log_corrections: Array
    """`(K, N)`: the marginal log density minus the log density at the conditional mean."""
    directions: Array
    """`(max_missing, K, D, N)`, orthonormal or zero. If `is_diagonal`, one mask of the axes."""
    is_diagonal: bool

    def compute_expected_scatter(self, responsibilities: Array) -> Array:
        """Return the weighted sum of the conditional covariances, stored as the factors are."""
        return self._sum_outer_products(responsibilities, self.directions)

    def sample(
        self, key: Array, counts: Array, has_frequencies: bool
    ) -> tuple[Array, Array | None]:
        """Return the mean of `counts[k, n]` random imputations of each row, and their scatter.

        The scatter is None without frequencies. Otherwise it is a sum of Wishart matrices, which
        Bartlett's decomposition samples.
        """
        mean_key, gamma_key, triangle_key = jax.random.split(key, 3)
        max_missing, dtype = len(self.directions), counts.dtype
        num_components, dim, num_rows = self.whitened.shape
        shape = (
            max_missing,
            num_components if has_frequencies else 1,
            dim if self.is_diagonal else 1,
            num_rows,
        )
        noise = (self.directions * _sample_normal(mean_key, shape, dtype)).sum(0)
        if not has_frequencies:
            return self.whitened + noise, None
        dof = counts[None, :, None] - 1 - np.arange(max_missing, dtype=dtype)[:, None, None, None]
        gamma_shapes = jnp.broadcast_to(jnp.maximum(dof, 1) / 2, shape)
        columns = self.directions * jnp.sqrt(2 * variates.gamma(gamma_key, gamma_shapes)[0])
        if max_missing > 1:
            normals = _sample_normal(triangle_key, (max_missing, *shape), dtype)
            lower_mask = np.tri(max_missing, k=-1, dtype=dtype)[..., None, None, None]
            columns += (lower_mask * normals * self.directions[:, None]).sum(0)
        scatter = self._sum_outer_products(jnp.ones_like(counts), jnp.where(dof > 0, columns, 0))
        return self.whitened + noise * lax.rsqrt(jnp.maximum(counts, 1))[:, None], scatter

    def _sum_outer_products(self, weights: Array, vectors: Array) -> Array:
        weighted = vectors * weights[None, :, None]
        if self.is_diagonal:
            return (weighted * vectors).sum((0, 3))[..., None]
        vectors = jnp.broadcast_to(vectors, weighted.shape)
        return jnp.einsum("skdn,sken->skde", weighted, vectors, precision="highest").sum(0)


def marginalize_missing(
    locations: DoubleWord,
    whitening: Array,
    rows: DoubleWord,
    observed_mask: Array,
    max_missing: int,
) -> ImputedRows:
    """Condition on the observed values of `(D, N)` rows, of which at most `max_missing` are not."""
    offsets = jnp.where(observed_mask[None], rows[None] - locations[..., None], 0)
    whitened = linalg.multiply(whitening, offsets)
    whitened = jnp.clip(whitened, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)
    dtype = whitened.dtype
    missing_mask = (~observed_mask).astype(dtype)
    if linalg.is_diagonal(whitening):
        log_terms = (math.log(2 * math.pi) / 2 - jnp.log(whitening)) * missing_mask[None]
        return ImputedRows(whitened, log_terms.sum(1), missing_mask[None, None], True)

    # Gram-Schmidt on the columns of `whitening` that belong to each row's missing values.
    scales = lax.stop_gradient(jnp.abs(whitening).max(1))
    log_corrections = linalg.dot(math.log(2 * math.pi) / 2 - jnp.log(scales), missing_mask)
    ranks = missing_mask * linalg.dot(jnp.tri(len(observed_mask), dtype=dtype), missing_mask)
    directions: list[Array] = []
    for rank in range(1, max_missing + 1):
        is_selected = ranks == rank
        direction = linalg.dot(whitening / scales[:, None], is_selected.astype(dtype))
        if directions:
            basis = jnp.stack(directions)
            direction -= (basis * (basis * direction[None]).sum(2, keepdims=True)).sum(0)
        squared_norms = jnp.where(is_selected.any(0)[None], (direction**2).sum(1), 1)
        direction = _end_gpu_kernel(direction * lax.rsqrt(squared_norms)[:, None])
        directions.append(direction)
        whitened -= direction * (direction * whitened).sum(1, keepdims=True)
        whitened = _end_gpu_kernel(whitened)
        log_corrections -= jnp.log(squared_norms) / 2
    return ImputedRows(whitened, log_corrections, jnp.stack(directions), False)


def _sample_normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Transform the fast uniform sampler, since these are most of a sweep's random numbers."""
    uniforms = variates.sample_uniform(key, math.prod(shape), dtype)
    centered = jnp.clip(2 * uniforms - 1, jnp.finfo(dtype).eps - 1)
    return _end_gpu_kernel(math.sqrt(2) * lax.erf_inv(centered)).reshape(shape)


def _end_gpu_kernel(values: Array) -> Array:
    """Prevent fusion on a GPU, where XLA would take minutes to compile all directions as one."""
    return values if get_device().platform == "cpu" else lax.optimization_barrier(values)
