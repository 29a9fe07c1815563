"""One Gibbs sweep over a spline's coefficients, τ and noise, at a cost independent of N.

The flat part is integrated out. Each τⱼ is updated with its term's coefficients integrated out too,
which avoids the funnel between them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxstat._core.numerics import lapack, variates
from jaxstat._core.numerics.batch_sizes import round_up_to_simd_width
from jaxstat._core.pytree import pytree
from jaxstat.spline._diagonalization import DiagonalizedModel, DiagonalizedTerm
from jaxstat.spline._prior import PenaltyStructure

# Metropolis steps on each log τ per sweep.
NUM_TAU_STEPS = 4


@pytree
class ChainState:
    """One chain's state in standardized units. Checkpoints depend on the order of the fields."""

    coefficients: Array
    log_noise: Array
    log_taus: Array
    coordinates: list[Array]
    """Each term's φ."""


class RawDraw(NamedTuple):
    """The stored fields of a `ChainState`."""

    coefficients: Array
    log_taus: Array
    log_noise: Array


class _SweepNormals(NamedTuple):
    terms: list[Array]
    joint: Array
    taus: Array
    flat: Array
    noise_scale: Array


def initialize_chain(key: Array, model: DiagonalizedModel) -> ChainState:
    """Return a state whose estimated τ are overdispersed around the closed-form fit's."""
    log_taus = model.log_taus
    if model.reduced.log_taus is None:
        proposal_scales = jnp.stack([_compute_proposal_scale(term) for term in model.terms])
        log_taus += proposal_scales * jax.random.normal(key, log_taus.shape)
    return ChainState(
        coefficients=jnp.zeros(len(model.reduced.penalty.transform)),
        log_noise=model.log_noise,
        log_taus=log_taus,
        coordinates=[jnp.zeros_like(term.prior_precision) for term in model.terms],
    )


def record_draw(state: ChainState) -> RawDraw:
    """Return the fields of `state` that a run stores."""
    return RawDraw(state.coefficients, state.log_taus, state.log_noise)


@jax.default_matmul_precision("highest")
def run_sweep(key: Array, state: ChainState, model: DiagonalizedModel) -> ChainState:
    """Update each term's τ and coordinates, then all coordinates jointly, then the noise."""
    terms, reduced = model.terms, model.reduced
    normal_key, gamma_key = jax.random.split(key)
    normals = _sample_normals(normal_key, reduced.penalty)
    coordinates, log_taus, log_noise = (
        list(state.coordinates),
        list(state.log_taus),
        state.log_noise,
    )
    pairs = zip(terms, coordinates, strict=True)
    residuals = model.target - sum(term.design @ values for term, values in pairs)

    for j, term in enumerate(terms):
        residuals += term.design @ coordinates[j]
        projection = residuals @ term.design
        if reduced.log_taus is None:
            log_taus[j] = _update_log_tau(normals.taus[j], log_taus[j], term, projection, log_noise)
        penalty = term.prior_precision * jnp.exp(log_noise - log_taus[j])
        precision = term.data_precision + penalty
        mean = (projection + penalty * term.prior_mean) / precision
        coordinates[j] = mean + normals.terms[j] * jnp.sqrt(jnp.exp(log_noise) / precision)
        residuals -= term.design @ coordinates[j]
    if len(terms) > 1:
        coordinates, residuals = _sample_terms_jointly(
            normals.joint, coordinates, residuals, terms, log_taus, log_noise
        )
    if reduced.log_noise is None:
        log_noise = _sample_log_noise(gamma_key, normals.noise_scale, log_noise, residuals, model)

    theta = model.flat_transform @ (model.flat_mean + jnp.exp(log_noise / 2) * normals.flat)
    theta += sum(term.transform @ values for term, values in zip(terms, coordinates, strict=True))
    coefficients = reduced.penalty.transform @ theta
    return ChainState(coefficients, log_noise, jnp.stack(log_taus), coordinates)


def _sample_normals(key: Array, penalty: PenaltyStructure) -> _SweepNormals:
    """Draw all of a sweep's normals in one call, since each call has a large fixed cost."""
    ranks, num_terms = penalty.ranks, len(penalty.ranks)
    num_joint = sum(ranks) if num_terms > 1 else 0
    lengths = [*ranks, num_joint, 2 * NUM_TAU_STEPS * num_terms, penalty.num_flat, 1]
    normals = jax.random.normal(key, (round_up_to_simd_width(sum(lengths)),))
    *terms, joint, taus, flat, noise_scale, _ = jnp.split(normals, np.cumsum(lengths))
    return _SweepNormals(terms, joint, taus.reshape(num_terms, -1, 2), flat, noise_scale[0])


def _compute_proposal_scale(term: DiagonalizedTerm) -> Array:
    """Return 2.4 posterior standard deviations of log τ, from its Fisher information."""
    return 2.4 / jnp.sqrt((term.data_precision**2).sum() / 2 + 0.1)


def _update_log_tau(
    normals: Array, log_tau: Array, term: DiagonalizedTerm, projection: Array, log_noise: Array
) -> Array:
    """Run Metropolis steps on log τ, with the term's coordinates integrated out."""
    precision_ratios = term.data_precision / term.prior_precision
    scores = projection - term.data_precision * term.prior_mean
    squared_scores = scores**2 / term.prior_precision * jnp.exp(-log_noise)

    def compute_log_prior(value: Array) -> Array:
        return (value - term.log_tau_scale) / 2 - jax.nn.softplus(value - term.log_tau_scale)

    for normal, log_uniform in zip(normals[:, 0], log_ndtr(normals[:, 1]), strict=True):
        proposal = log_tau + _compute_proposal_scale(term) * normal
        old_ratio, new_ratio = jnp.exp(log_tau - log_noise), jnp.exp(proposal - log_noise)
        old_variances = 1 + old_ratio * precision_ratios
        new_variances = 1 + new_ratio * precision_ratios
        # The difference is taken in each direction before the sum, to avoid cancellation.
        differences = squared_scores / old_variances * (new_ratio - old_ratio) / new_variances
        log_ratio = (differences - jnp.log(new_variances / old_variances)).sum() / 2
        log_acceptance = log_ratio + compute_log_prior(proposal) - compute_log_prior(log_tau)
        log_tau = jnp.where(log_uniform < log_acceptance, proposal, log_tau)
    return log_tau


def _sample_terms_jointly(
    normals: Array,
    coordinates: list[Array],
    residuals: Array,
    terms: tuple[DiagonalizedTerm, ...],
    log_taus: list[Array],
    log_noise: Array,
) -> tuple[list[Array], Array]:
    """Return new coordinates and residuals. Separate updates mix slowly on correlated columns."""
    design = jnp.concatenate([term.design for term in terms], 1)
    current = jnp.concatenate(coordinates)
    pairs = zip(terms, log_taus, strict=True)
    penalty = jnp.concatenate(
        [term.prior_precision * jnp.exp(log_noise - log_tau) for term, log_tau in pairs]
    )
    factor = lapack.cholesky(design.T @ design + jnp.diag(penalty))
    whitened = lapack.solve_triangular(factor, residuals @ design - penalty * current, lower=True)
    whitened += jnp.exp(log_noise / 2) * normals
    step = lapack.solve_triangular(factor, whitened, trans=1, lower=True)
    # The factorization can fail in float32 for collinear terms; skipping the update is valid too.
    step = jnp.where(jnp.isfinite(factor).all(), step, 0)
    boundaries = np.cumsum([len(values) for values in coordinates])[:-1]
    return jnp.split(current + step, boundaries), residuals - design @ step


def _sample_log_noise(
    key: Array, normal: Array, log_noise: Array, residuals: Array, model: DiagonalizedModel
) -> Array:
    """Draw the log noise variance: a squared half-Cauchy is inverse-gamma with a gamma rate."""
    rate = -log_ndtr(normal) / (1 / jnp.exp(log_noise) + jnp.exp(-model.log_y_variance))
    shape = (model.reduced.total_weight - len(model.flat_mean) + 1) / 2
    sum_of_squares = model.reduced.min_sum_of_squares + residuals @ residuals
    _, log_gamma = variates.gamma(key, shape)
    return jnp.log(rate + sum_of_squares / 2) - log_gamma
