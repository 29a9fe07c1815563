"""The features [1, x, xxᵀ], whose weighted sums are a Gaussian's sufficient statistics.

A component's log density is linear in them, so they serve all components and chains at once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat.conjugate._normal_inverse_wishart_update import WhiteningTransform
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._gaussian.coordinates import make_whitening_transform
from jaxstat.mixture._gaussian.covariance_structures import CovarianceStructure
from jaxstat.mixture._gaussian.density import compute_log_normalizers
from jaxstat.mixture._gaussian.distribution import GaussianMixture


class Components(NamedTuple):
    """A mixture's parameters in the form that the kernels read."""

    transform: WhiteningTransform
    log_normalizers: Array
    """Each component's weighted log density at its own mean."""
    is_dense: bool

    @classmethod
    def from_model(cls, model: GaussianMixture) -> "Components":
        log_normalizers = compute_log_normalizers(model)
        return cls(make_whitening_transform(model), log_normalizers, model.structure.is_dense)


def get_feature_indices(dim: int, is_dense: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the two entries of [1, x] whose product is each feature."""
    rows, columns = np.tril_indices(dim) if is_dense else np.diag_indices(dim)
    return np.r_[np.arange(dim + 1), rows + 1], np.r_[np.zeros(dim + 1, int), columns + 1]


def count_features(dim: int, is_dense: bool) -> int:
    """Return the number of sums per component."""
    return len(get_feature_indices(dim, is_dense)[0])


def compute_features(
    rows: DoubleWord, dataset: Dataset, structure: CovarianceStructure
) -> Float[Array, "features rows"]:
    """Return the features of `(D, N)` rows, in the coordinates of `make_common_transform`."""
    scales = linalg.diagonal(structure.project_factors(dataset.iqr[:, None], 1, dataset.dim)[0])
    standardized = (rows - dataset.median[:, None]) * (1 / scales)[:, None]
    left, right = get_feature_indices(dataset.dim, structure.is_dense)
    padded = jnp.concatenate([jnp.ones_like(standardized[:1]), standardized])
    return padded[left] * padded[right]


def unpack_sums(sums: Array, dim: int, is_dense: bool) -> tuple[Array, Array, Array]:
    """Split `(K, features)` sums into counts, first moments and second moments."""
    second_moment = sums[:, dim + 1 :]
    if is_dense:
        indices = np.zeros((dim, dim), int)
        indices[np.tril_indices(dim)] = np.arange(second_moment.shape[1])
        second_moment = second_moment[:, np.maximum(indices, indices.T)]
    return sums[:, 0], sums[:, 1 : dim + 1], second_moment if is_dense else second_moment[..., None]


def make_common_transform(model: GaussianMixture, dataset: Dataset) -> WhiteningTransform:
    """Return the standardization by the columns' medians and IQRs, repeated for each component."""
    factors = model.structure.project_factors(dataset.iqr[:, None], model.num_components, model.dim)
    shape = model.locations.high.shape
    locations = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), dataset.median)
    mask = linalg.get_diagonal_mask(factors)
    whitening = jnp.where(mask, 1 / jnp.where(mask, factors, 1), 0)
    return WhiteningTransform(locations, factors, whitening)


def compute_coefficients(
    components: Components, common: WhiteningTransform, max_abs_deviations: Array
) -> tuple[Float[Array, "components features"], Float[Array, " components"]]:
    """Return the log joint's coefficients, and the factor by which they magnify rounding errors.

    That factor is about the squared distance from the median in the component's own standard
    deviations. It is also large for an ill-conditioned covariance.
    """
    transform, log_normalizers, is_dense = components
    num_components, dim = transform.locations.high.shape
    # This clips only where the coefficients are not used; an overflow would make gradients NaN.
    clip = functools.partial(jnp.clip, min=-1e6, max=1e6)
    scales = linalg.diagonal(common.cholesky_factors)
    whitening = clip(transform.whitening * (scales[:, None] if is_dense else scales[..., None]))
    origin = clip(transform.whiten_points(common.locations))
    transposed = whitening.mT if is_dense else whitening
    precision_shape = num_components, dim, whitening.shape[-1]
    precision = jnp.broadcast_to(linalg.compute_gram_matrix(transposed), precision_shape)
    rows, columns = (indices[dim + 1 :] - 1 for indices in get_feature_indices(dim, is_dense))
    multipliers = np.where(rows == columns, 0.5, 1).astype(log_normalizers.dtype)[None]
    terms = [
        (log_normalizers - (origin**2).sum(1) / 2)[:, None],
        -linalg.matvec(transposed, origin),
        -multipliers * precision[:, rows, columns if is_dense else 0],
    ]
    inverse_scales = linalg.diagonal(common.whitening)
    std = linalg.compute_marginal_std(inverse_scales[..., None] * transform.cholesky_factors)
    # A component outside the range of the rows, as empty ones often are, causes no cancellation.
    distances = jnp.abs(transform.locations - common.locations)
    distances = jnp.minimum(distances, max_abs_deviations[None])
    mean_squares = std**2 + (distances * inverse_scales) ** 2
    cancellation = (mean_squares * linalg.diagonal(precision)).sum(1)
    return jnp.concatenate(terms, 1), jnp.where(log_normalizers == -jnp.inf, 0, cancellation)
