"""Unconstrained coordinates of a Gaussian mixture.

There is one transform: means and Cholesky factors whitened by a reference mixture, with logarithms
on the factors' diagonals. EM, bridge sampling and optimizers each scale and pack it differently.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics import linalg
from jaxstat._core.pytree import pytree, replace
from jaxstat.conjugate._normal_inverse_wishart_update import WhiteningTransform
from jaxstat.mixture._gaussian.density import GaussianParameters
from jaxstat.mixture._protocol import LocalCoordinates


def to_coordinates(transform: WhiteningTransform, model: GaussianParameters) -> tuple[Array, Array]:
    """Return the whitened means and log-Cholesky factors of `model`."""
    factors = linalg.multiply(transform.whitening, model.cholesky_factors)
    mask = linalg.get_diagonal_mask(factors)
    log_factors = jnp.where(mask, jnp.log(jnp.where(mask, factors, 1)), factors)
    return transform.whiten_points(model.locations), log_factors


def from_coordinates[Model: GaussianParameters](
    reference: Model, logits: Array, offsets: Array, log_factors: Array
) -> Model:
    """Invert `to_coordinates` for the transform that whitens `reference`."""
    mask = linalg.get_diagonal_mask(log_factors)
    factors = jnp.where(mask, jnp.exp(jnp.where(mask, log_factors, 0)), jnp.tril(log_factors))
    return replace(
        reference,
        log_weights=jax.nn.log_softmax(logits),
        locations=reference.locations + linalg.matvec(reference.cholesky_factors, offsets),
        cholesky_factors=linalg.multiply(reference.cholesky_factors, factors),
    )


def make_whitening_transform(model: GaussianParameters) -> WhiteningTransform:
    """Return the transform under which each component of `model` is standard normal."""
    return WhiteningTransform.from_cholesky(model.locations, model.cholesky_factors)


class GaussianLocalCoordinates[Model: GaussianParameters](LocalCoordinates[Model]):
    """Points of shape `(K, D, 2 + columns)`: the log weight, the mean and the factor."""

    def __init__(self, reference: Model) -> None:
        super().__init__(reference)
        self.transform = make_whitening_transform(self.reference)

    def encode(self, model: Model) -> Array:
        offsets, log_factors = to_coordinates(self.transform, model)
        mask = linalg.get_diagonal_mask(log_factors)
        log_factors = jnp.where(mask, math.sqrt(2) * log_factors, log_factors)
        logits = model.log_weights - self.reference.log_weights
        logits = jnp.nan_to_num(logits, posinf=0, neginf=0)
        return self._pack(logits / math.sqrt(model.dim), offsets, log_factors)

    def decode(self, point: Array) -> Model:
        reference = self.reference
        num_factors, num_rows, _ = reference.cholesky_factors.shape
        log_factors = point[:num_factors, :num_rows, 2:]
        mask = linalg.get_diagonal_mask(log_factors)
        log_factors = jnp.where(mask, log_factors / math.sqrt(2), log_factors)
        logits = reference.log_weights + point[:, 0, 0] * math.sqrt(reference.dim)
        return from_coordinates(reference, logits, point[..., 1], log_factors)

    def estimate_rounding_error(self) -> Array:
        marginal_std = linalg.compute_marginal_std(self.reference.cholesky_factors)
        condition = linalg.matvec(jnp.abs(self.transform.whitening), marginal_std)
        errors = self._pack(
            1 + jnp.abs(self.reference.log_weights), condition, condition[..., None]
        )
        return 4 * jnp.finfo(self.reference.dtype).eps * errors

    def _pack(self, logits: Array, offsets: Array, log_factors: Array) -> Array:
        shape = self.reference.locations.high.shape
        blocks = [
            jnp.broadcast_to(logits[:, None, None], (*shape, 1)),
            jnp.broadcast_to(offsets[..., None], (*shape, 1)),
            jnp.broadcast_to(log_factors, (*shape, self.reference.cholesky_factors.shape[-1])),
        ]
        return jnp.concatenate(blocks, -1)


@dataclasses.dataclass
class GaussianFlatCoordinates[Model: GaussianParameters]:
    """`FlatCoordinates`: log odds against the first weight, the means, and the lower triangles."""

    reference: Model
    is_active: Array

    def __post_init__(self) -> None:
        self.transform = make_whitening_transform(self.reference)
        _, num_rows, num_columns = self.reference.cholesky_factors.shape
        self.lower_indices = np.tril_indices(num_rows, m=num_columns)

    def get_free_mask(self) -> Array:
        factors = self.reference.cholesky_factors
        mean_mask = jnp.broadcast_to(self.is_active[:, None], self.reference.locations.high.shape)
        factor_mask = jnp.broadcast_to(self.is_active[: len(factors), None, None], factors.shape)
        return self._pack(self.is_active, mean_mask, factor_mask)

    def encode(self, model: Model) -> tuple[Array, Array]:
        offsets, log_factors = to_coordinates(self.transform, model)
        point = self._pack(model.log_weights - model.log_weights[0], offsets, log_factors)
        num_factors, num_rows, num_columns = log_factors.shape
        log_diagonals = linalg.diagonal(log_factors)
        exponents = np.arange(num_columns, dtype=model.dtype)[None]
        factor_terms = (math.log(2) - exponents * log_diagonals).sum(1)
        mean_terms = jnp.where(self.is_active, log_diagonals.sum(-1) * (model.dim // num_rows), 0)
        log_measure = factor_terms.sum(where=self.is_active[:num_factors]) - mean_terms.sum()
        return jnp.where(self.get_free_mask(), point, 0), log_measure

    def decode(self, point: Array) -> Model:
        num_components, dim = self.reference.locations.high.shape
        bounds = [num_components - 1, num_components - 1 + num_components * dim]
        log_odds, offsets, entries = jnp.split(point, bounds)
        zeros = jnp.zeros_like(self.reference.cholesky_factors)
        log_factors = zeros.at[:, *self.lower_indices].set(entries.reshape(len(zeros), -1))
        logits = jnp.where(self.is_active, jnp.pad(log_odds, (1, 0)), -jnp.inf)
        return from_coordinates(self.reference, logits, offsets.reshape(-1, dim), log_factors)

    def _pack(self, logits: Array, offsets: Array, log_factors: Array) -> Array:
        entries = log_factors[:, *self.lower_indices]
        return jnp.concatenate([logits[1:], offsets.ravel(), entries.ravel()])


# The logit that replaces the logarithm of a zero weight.
MIN_LOGIT = -80


@pytree
class Unconstrained:
    """A mixture's parameters without bounds, from `GaussianMixture.unconstrained`.

    They are in the standard deviations of the mixture that they started from, so one learning rate
    suits data in any units, and the covariance type is preserved.
    """

    logits: Array
    offsets: Array
    """The whitened displacements of the means."""
    log_cholesky_factors: Array
    """Lower triangles, with logarithms on the diagonal."""
    start: GaussianParameters
    """The reference mixture, which gets no gradient."""


def make_unconstrained(model: GaussianParameters) -> Unconstrained:
    """Return the coordinates of `model` with itself as the reference."""
    model = replace(model, log_weights=jnp.maximum(model.log_weights, MIN_LOGIT))
    offsets = jnp.zeros_like(model.locations.high)
    return Unconstrained(model.log_weights, offsets, jnp.zeros_like(model.cholesky_factors), model)


@jax.jit
def constrain_parameters(parameters: Unconstrained) -> GaussianParameters:
    """Return the mixture at `parameters`."""
    start = lax.stop_gradient(parameters.start)
    return from_coordinates(
        start, parameters.logits, parameters.offsets, parameters.log_cholesky_factors
    )
