"""Priors on the coefficients, in coordinates that separate the flat directions from the others.

With β = transform @ θ, the first `num_flat` entries of θ have a flat prior, and term j's rows of
`factor @ θ` are N(0, τⱼ I). The flat part is exact, so in float32 τ = 0 gives a linear function.
"""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import block_diag

from jaxstat._core.numerics import lapack, linalg
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat.conjugate._least_squares import keep_tangent_only
from jaxstat.spline._basis import BSpline
from jaxstat.spline._roughness import (
    check_roughness_defined,
    compute_greville_abscissae,
    compute_roughness_factor,
    compute_roughness_variance,
)

type TermPrior = Literal["roughness", "identity"] | ArrayLike
type PriorLike = TermPrior | Sequence[TermPrior]


@pytree
class PenaltyStructure:
    """The priors of all the terms."""

    transform: Array
    factor: Array
    """The penalty at τ = 1 is the squared norm of `factor @ θ`."""
    log_determinants: Array
    """Of each term's square block of `factor`."""
    variances: Array
    """Each term's mean prior variance of a coefficient at τ = 1, excluding its flat part."""
    constant_coordinates: Array | None
    """The θ of the constant function 1, for a proper prior whose support contains it."""
    num_flat: int = static()
    ranks: tuple[int, ...] = static()
    """The number of rows of `factor` in each term."""

    @property
    def membership(self) -> np.ndarray:
        """A `(J, rows)` indicator of each term's rows of `factor`."""
        return np.repeat(np.eye(len(self.ranks), dtype=get_float_dtype()), self.ranks, 1)

    def get_term_rows(self, term: int) -> slice:
        """Return the rows of `factor` that belong to `term`."""
        return slice(sum(self.ranks[:term]), sum(self.ranks[: term + 1]))

    def sum_by_term(self, values: Array) -> Array:
        """Sum one value per row of `factor` within each term."""
        return (self.membership * values[None]).sum(1)

    def repeat_by_row(self, values: Array) -> Array:
        """Repeat one value per term for each of its rows of `factor`."""
        return jnp.repeat(values, np.array(self.ranks))


def validate_prior(prior: PriorLike, bases: tuple[BSpline, ...]) -> PenaltyStructure:
    """Return the structure of `prior`: one prior for all the terms, or a list of one per term."""
    priors: Sequence[object] = [prior] * len(bases)
    if isinstance(prior, tuple | list) and all(
        isinstance(entry, str) or np.ndim(entry) == 2 for entry in prior
    ):
        priors = prior
    if len(priors) != len(bases):
        raise ValueError(f"prior has {len(priors)} entries, but x has {len(bases)} columns.")
    factors = [
        _validate_term_prior(term_prior, basis, is_additive=len(bases) > 1)
        for term_prior, basis in zip(priors, bases, strict=True)
    ]
    return _build_structure(bases, factors, _find_constant_coordinates(factors))


def _validate_term_prior(
    prior: object, basis: BSpline, is_additive: bool
) -> HostOrDeviceArray | None:
    """Return a factor of the term's prior covariance, or None for the roughness prior."""
    if isinstance(prior, str):
        check_option("prior", prior, ("roughness", "identity"))
        if prior == "roughness":
            check_roughness_defined(basis.offsets, basis.degree)
            return None
        prior = np.eye(basis.num_basis)
    covariance, num_basis = validate_float_array("prior", prior), basis.num_basis
    if covariance.shape != (num_basis, num_basis):
        raise ValueError(
            f"prior must be 'roughness', 'identity' or a {num_basis} by {num_basis} covariance "
            f"matrix; got shape {covariance.shape}."
        )
    # In an additive model the intercept is separate, so a term keeps only its contrasts.
    centering = np.eye(num_basis) - is_additive / num_basis
    if is_concrete(covariance):
        return _factorize_covariance(covariance, centering, is_additive)
    with jax.default_matmul_precision("highest"):
        centered = jnp.asarray(centering @ covariance @ centering)
        # Contrasts have one dimension fewer.
        return _factorize_traced_covariance((centered + centered.T) / 2)[:, is_additive:]


def _factorize_covariance(
    covariance: HostOrDeviceArray, centering: np.ndarray, is_additive: bool
) -> np.ndarray:
    """Return F of full column rank with F Fᵀ = `centering @ covariance @ centering`."""
    tolerance = len(covariance) * np.finfo(covariance.dtype).eps
    covariance = linalg.validate_symmetric("prior", covariance)
    eigenvalues = np.linalg.eigvalsh(covariance)
    if eigenvalues[0] < -max(tolerance, 1e-6) * eigenvalues[-1] or eigenvalues[-1] <= 0:
        raise ValueError(
            f"prior must be positive semi-definite and nonzero, but its eigenvalues range from "
            f"{eigenvalues[0]:.3g} to {eigenvalues[-1]:.3g}."
        )
    # The rank of the correlation matrix keeps coefficients that have relatively tiny variances.
    covariance = centering @ covariance @ centering
    std = np.sqrt(np.maximum(np.diagonal(covariance), tolerance * eigenvalues[-1] * is_additive))
    positive_std = np.where(std > 0, std, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(positive_std, positive_std))
    is_resolved = eigenvalues > tolerance * max(eigenvalues[-1], 1)
    if not is_resolved.any():
        raise ValueError("prior restricts a term to a constant, which duplicates the intercept.")
    return std[:, None] * eigenvectors[:, is_resolved] * np.sqrt(eigenvalues[is_resolved])


def _factorize_traced_covariance(covariance: Array) -> Array:
    """Return a full-rank factor, differentiable in every direction; NaN if Σ is indefinite."""
    value, eps = lax.stop_gradient(covariance), jnp.finfo(covariance.dtype).eps
    diagonal = jnp.diagonal(value)
    std = jnp.sqrt(jnp.maximum(diagonal, eps**2 * diagonal.max()))
    eigenvalues, eigenvectors = lapack.eigh(value / std[:, None] / std[None])
    scales = jnp.sqrt(jnp.maximum(eigenvalues, eps * eigenvalues[-1] / 8))[None]
    scales = jnp.where(eigenvalues[0] < -(eps**0.5) * eigenvalues[-1], jnp.nan, scales)
    tangent = keep_tangent_only(covariance) @ (eigenvectors / std[:, None] / scales) / 2
    return std[:, None] * eigenvectors * scales + tangent


def _find_constant_coordinates(factors: list[HostOrDeviceArray | None]) -> np.ndarray | None:
    if len(factors) > 1 or not isinstance(factors[0], np.ndarray):
        return None
    coordinates = np.linalg.lstsq(factors[0], np.ones(len(factors[0])))[0]
    return coordinates if np.abs(factors[0] @ coordinates - 1).max() < 1e-12 else None


@jax.jit
def _build_structure(
    bases: tuple[BSpline, ...],
    covariance_factors: list[Array | None],
    constant_coordinates: Array | None,
) -> PenaltyStructure:
    flat_blocks, penalized_blocks, penalty_factors, variances = [], [], [], []
    for basis, covariance_factor in zip(bases, covariance_factors, strict=True):
        if covariance_factor is None:
            # A curve is a linear function plus coefficients whose first and last are zero.
            abscissae = compute_greville_abscissae(basis.offsets, basis.degree)
            linear = abscissae - abscissae.mean()
            flat_blocks.append((linear / jnp.linalg.norm(linear))[:, None])
            penalized_blocks.append(jnp.eye(basis.num_basis)[:, 1:-1])
            penalty_factors.append(compute_roughness_factor(basis.offsets, basis.degree)[:, 1:-1])
            variances.append(jnp.asarray(compute_roughness_variance(basis.num_basis), linear.dtype))
        else:
            flat_blocks.append(jnp.zeros((basis.num_basis, 0)))
            penalized_blocks.append(covariance_factor)
            penalty_factors.append(jnp.eye(covariance_factor.shape[1]))
            variances.append((covariance_factor**2).sum(1).mean())
    flat = block_diag(*flat_blocks)
    if len(bases) > 1 or covariance_factors[0] is None:
        # The first term's functions sum to one, so they represent the intercept.
        intercept = (jnp.arange(len(flat)) < bases[0].num_basis) / bases[0].num_basis ** 0.5
        flat = jnp.concatenate([intercept[:, None], flat], 1)
    return PenaltyStructure(
        transform=jnp.concatenate([flat, block_diag(*penalized_blocks)], 1),
        factor=jnp.pad(block_diag(*penalty_factors), ((0, 0), (flat.shape[1], 0))),
        log_determinants=jnp.stack([lapack.slogdet(factor)[1] for factor in penalty_factors]),
        variances=jnp.stack(variances),
        constant_coordinates=constant_coordinates,
        num_flat=flat.shape[1],
        ranks=tuple(len(factor) for factor in penalty_factors),
    )


@jax.jit
def drop_terms(structure: PenaltyStructure, is_dropped: Array) -> PenaltyStructure:
    """Return a structure of roughness priors in which the dropped terms are zero at every θ."""
    is_zero = jnp.concatenate([jnp.zeros(1, bool), is_dropped, structure.repeat_by_row(is_dropped)])
    return replace(structure, transform=jnp.where(is_zero[None], 0, structure.transform))
