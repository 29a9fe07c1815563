"""The divergence between Gaussian components and their average, for relabeling.

Weights and covariances count as well as means, so components with equal means are distinguished.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import count_bytes, replace
from jaxstat._core.tracing import get_device
from jaxstat.mixture._gaussian.conjugate import compute_posterior
from jaxstat.mixture._gaussian.coordinates import make_whitening_transform
from jaxstat.mixture._gaussian.density import clip_whitened, compute_log_normalizers
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.statistics import Statistics

# Up to this many columns, a GPU whitens each pair of components without storing the result.
MAX_FUSED_DIM = 16


def make_divergence(reference: GaussianMixture) -> Callable[[GaussianMixture], Array]:
    """See `ComponentFamily.make_divergence`."""
    whitening = linalg.inverse(reference.cholesky_factors)
    log_normalizers = jnp.maximum(compute_log_normalizers(reference), -linalg.MAX_WHITENED_DISTANCE)
    sum_squares = sum_whitened_squares_fused if _is_fused(reference) else sum_whitened_squares

    def compute_divergence(model: GaussianMixture) -> Array:
        factors = model.cholesky_factors
        means = jax.tree.map(jnp.transpose, model.locations)
        offsets = means[None] - reference.locations[..., None]
        traces = sum_squares(whitening[:, None], factors[None]).sum(-1)
        distances = sum_squares(whitening, offsets) + traces * (model.dim // factors.shape[1])
        return model.weights[None] * (distances / 2 - log_normalizers[:, None])

    return compute_divergence


def estimate_divergence_bytes(reference: GaussianMixture) -> int:
    """Return the workspace of `make_divergence` per model."""
    component_bytes = count_bytes(reference.locations if _is_fused(reference) else reference)
    return 4 * max(reference.num_components * component_bytes, count_bytes(reference))


def _is_fused(model: GaussianMixture) -> bool:
    # Traced draws have no device, so this uses the default one. It only affects speed.
    return get_device().platform != "cpu" and model.dim <= MAX_FUSED_DIM


def sum_whitened_squares(whitening: Array, columns: Array) -> Array:
    """Return the squared norm of each column of `whitening @ columns`."""
    return (clip_whitened(linalg.multiply(whitening, columns)) ** 2).sum(-2)


def sum_whitened_squares_fused(whitening: Array, columns: Array) -> Array:
    """The same for a lower triangular `whitening`, in elementwise operations only."""

    def whiten_row(i: int) -> Array:
        terms = [whitening[..., i, j, None] * columns[..., j, :] for j in range(i + 1)]
        return functools.reduce(jnp.add, terms)

    if linalg.is_diagonal(whitening):
        rows = list(jnp.unstack(whitening * columns, axis=-2))
    else:
        rows = [whiten_row(i) for i in range(whitening.shape[-1])]
    return functools.reduce(jnp.add, [clip_whitened(row) ** 2 for row in rows])


def average_models(models: GaussianMixture, reference: GaussianMixture) -> GaussianMixture:
    """Return the mixture whose components match the pooled moments of a batch of `models`."""
    transform = make_whitening_transform(reference)

    def compute_moments(model: GaussianMixture) -> tuple[Array, Array, Array]:
        weights = model.weights
        means = clip_whitened(transform.whiten_points(model.locations))
        factors = clip_whitened(linalg.multiply(transform.whitening, model.cholesky_factors))
        covariances = linalg.compute_gram_matrix(factors)
        second_moments = covariances + linalg.outer(means, means, covariances)
        return weights, weights[:, None] * means, weights[:, None, None] * second_moments

    # A small weight on the reference preserves the components that are empty in every model.
    counts, first_moment, second_moment = jax.tree.map(
        lambda moments, reference_moment: moments.sum(0) + 1e-6 * reference_moment,
        jax.vmap(compute_moments)(models),
        compute_moments(replace(reference, log_weights=jnp.zeros_like(reference.log_weights))),
    )
    statistics = Statistics(counts, first_moment, second_moment, transform, reference.covariance)
    return compute_posterior(None, statistics).mode()
