"""The stored parameters of a Gaussian mixture, and its density."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxstat._core.numerics import linalg
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.linalg import MAX_WHITENED_DISTANCE
from jaxstat.mixture._gaussian.covariance_structures import CovarianceStructure, get_structure
from jaxstat.mixture._gaussian.missing_values import marginalize_missing
from jaxstat.mixture._protocol import Mixture


class GaussianParameters(Mixture):
    """The fields of `GaussianMixture`, for the functions that its methods call."""

    locations: DoubleWord
    cholesky_factors: Array
    covariance: str

    @property
    def dim(self) -> int:
        """The number of columns, D."""
        return self.locations.high.shape[-1]

    @property
    def structure(self) -> CovarianceStructure:
        """The object for the covariance type."""
        return get_structure(self.covariance)


@jax.jit
def get_dense_factors(model: GaussianParameters) -> Float[Array, "*batch dim dim"]:
    """Return one dense Cholesky factor per component, for any structure."""
    shape = (*model.locations.high.shape, model.dim)
    return jnp.broadcast_to(linalg.to_dense(model.cholesky_factors, model.dim), shape)


@jax.jit
def get_conditional_std(model: GaussianParameters) -> Float[Array, "*batch dim"]:
    """Return each component's standard deviation in each column, given the earlier columns."""
    return jnp.broadcast_to(linalg.diagonal(model.cholesky_factors), model.locations.high.shape)


def compute_log_normalizers(model: GaussianParameters) -> Float[Array, " components"]:
    """Return each component's weighted log density at its own mean."""
    log_determinants = linalg.log_determinant(model.cholesky_factors, model.dim)
    return model.log_weights - log_determinants - model.dim * math.log(2 * math.pi) / 2


def clip_whitened(values: Array) -> Array:
    """Bound whitened distances, so that the sums of their squares are finite."""
    return jnp.clip(values, -MAX_WHITENED_DISTANCE, MAX_WHITENED_DISTANCE)


def whiten_rows(
    locations: DoubleWord, whitening: Array, rows: DoubleWord
) -> Float[Array, "components dim rows"]:
    """Return `(D, N)` rows in the coordinates in which each component is standard normal."""
    return clip_whitened(linalg.multiply(whitening, rows[None] - locations[..., None]))


def compute_whitened_log_joint(
    log_normalizers: Float[Array, " components"], whitened: Float[Array, "components dim rows"]
) -> Float[Array, "components rows"]:
    """Return log p(row, component) from the result of `whiten_rows`."""
    squares = whitened**2
    # An unrolled sum fuses with the whitening, whose result is then never stored.
    if squares.shape[1] <= linalg.MAX_UNROLLED_SIZE:
        distances = functools.reduce(jnp.add, squares.swapaxes(0, 1))
    else:
        distances = squares.sum(1)
    return log_normalizers[:, None] - distances / 2


def evaluate_components(
    model: GaussianParameters,
    rows: DoubleWord,
    observed_mask: Bool[Array, "dim rows"] | None = None,
    max_missing: int = 0,
    whitening: Array | None = None,
) -> tuple[Float[Array, "components rows"], Float[Array, "components dim rows"]]:
    """Return the log joint, and the whitened rows with missing values at their conditional means.

    `whitening` is the inverse of the Cholesky factors, if the caller has it already.
    """
    log_normalizers = compute_log_normalizers(model)
    whitening = linalg.inverse(model.cholesky_factors) if whitening is None else whitening
    if observed_mask is None:
        whitened = whiten_rows(model.locations, whitening, rows)
        return compute_whitened_log_joint(log_normalizers, whitened), whitened
    imputed = marginalize_missing(model.locations, whitening, rows, observed_mask, max_missing)
    log_joint = compute_whitened_log_joint(log_normalizers, imputed.whitened)
    return log_joint + imputed.log_corrections, imputed.whitened
