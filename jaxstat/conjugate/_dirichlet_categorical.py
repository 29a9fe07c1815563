"""The Dirichlet-categorical family and its two-outcome case, the beta-Bernoulli."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat import random
from jaxstat._core.numerics.special import compute_stirling_remainder
from jaxstat._core.pytree import construct_unchecked, pytree
from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_unbatched, require_key, validate_integer
from jaxstat._core.validation.arrays import (
    check_values,
    fill_unused_rows,
    validate_float_array,
    validate_hyperparameter,
    validate_sample_weight,
)
from jaxstat._core.validation.frames import unwrap_series


@pytree
class DirichletCategorical:
    """A Dirichlet distribution of the probabilities of the outcomes 0 to K - 1.

    Args:
        concentration: `(K,)` positive numbers, with K at least 2.

    Raises:
        ValueError: if `concentration` is invalid. The methods raise it for an outcome that is not
            an integer from 0 to K - 1; under `jit` they return NaN instead.
    """

    concentration: Array
    _public_fields = ("concentration",)

    def __init__(self, concentration: ArrayLike) -> None:
        concentration = validate_hyperparameter("concentration", concentration, max_ndim=1)
        if concentration.size < 2:
            raise ValueError("concentration must have one entry for each of at least 2 outcomes.")
        vars(self).update(concentration=concentration)

    def update(
        self, data: DataLike, *, sample_weight: DataLike | None = None
    ) -> "DirichletCategorical":
        """Return the posterior.

        Args:
            data: `(N,)` outcomes.
            sample_weight: `(N,)` frequency weights.
        """
        counts = self._count_outcomes(data, sample_weight)
        return construct_unchecked(DirichletCategorical, concentration=self.concentration + counts)

    def log_predictive(self, new: DataLike) -> Array:
        """Return the log predictive probability of each outcome in `new`, separately."""
        outcomes = self._validate_outcomes("new", new, None)
        log_probabilities = jnp.log(self.concentration / self.concentration.sum())
        return jnp.where(self._is_valid(outcomes), log_probabilities[outcomes.astype(int)], jnp.nan)

    def log_evidence(self, data: DataLike, *, sample_weight: DataLike | None = None) -> Array:
        """Return the log marginal probability of a sequence, given as for `update`."""
        return _compute_log_evidence(self.concentration, self._count_outcomes(data, sample_weight))

    @require_key
    def sample(self, key: Array, num_samples: int) -> Array:
        """Return `(num_samples, K)` draws of the probabilities."""
        check_unbatched(self, self.concentration.shape[:-1])
        return random.dirichlet(
            key, self.concentration, validate_integer("num_samples", num_samples)
        )

    def __repr__(self) -> str:
        return f"DirichletCategorical(concentration={self.concentration})"

    def _is_valid(self, outcomes: HostOrDeviceArray) -> HostOrDeviceArray:
        is_in_range = (outcomes >= 0) & (outcomes < len(self.concentration))
        return is_in_range & (outcomes == outcomes.round())

    def _validate_outcomes(
        self, name: str, data: DataLike, weights: HostOrDeviceArray | None
    ) -> HostOrDeviceArray:
        check_unbatched(self, self.concentration.shape[:-1])
        outcomes = validate_float_array(name, unwrap_series(data))
        if outcomes.ndim > 1:
            raise ValueError(f"{name} must be a 1-D array of outcomes; got shape {outcomes.shape}.")
        outcomes = fill_unused_rows(outcomes, weights, 0)
        requirement = f"an integer from 0 to {len(self.concentration) - 1}"
        check_values(name, outcomes, self._is_valid, requirement)
        return outcomes

    def _count_outcomes(self, data: DataLike, sample_weight: DataLike | None) -> HostOrDeviceArray:
        weights = validate_sample_weight(
            sample_weight, np.size(unwrap_series(data)), allow_none_used=True
        )
        outcomes = self._validate_outcomes("data", data, weights).reshape(-1)
        num_outcomes = len(self.concentration)
        if is_concrete(outcomes, weights):
            return np.bincount(np.asarray(outcomes, int), weights, num_outcomes).astype(
                get_float_dtype()
            )
        counts = jnp.bincount(outcomes.astype(int), weights, length=num_outcomes)
        return jnp.where(self._is_valid(outcomes).all(), counts, jnp.nan)


@jax.jit
def _compute_log_evidence(prior: Array, counts: Array) -> Array:
    """Return log B(prior + counts) - log B(prior), with the large terms canceled analytically."""
    posterior = prior + counts
    is_largest = jnp.arange(len(posterior)) == posterior.argmax()
    # The logarithm of a fraction near 1 is accurate only when computed from its complement.
    complement = jnp.where(is_largest, 0, posterior).sum() / posterior.sum()
    log_fractions = jnp.where(
        is_largest, jnp.log1p(-complement), jnp.log(posterior / posterior.sum())
    )
    log_ratios = jnp.log1p(counts / prior) - jnp.log1p(counts.sum() / prior.sum())
    terms = counts * log_fractions + prior * log_ratios
    terms += compute_stirling_remainder(prior) - compute_stirling_remainder(posterior)
    return (
        terms.sum()
        + compute_stirling_remainder(posterior.sum())
        - compute_stirling_remainder(prior.sum())
    )


@pytree
class BetaBernoulli:
    """A Beta(a, b) distribution of the probability of a 1, for outcomes of 0 or 1.

    Args:
        a: the positive pseudo-count of 1s.
        b: the positive pseudo-count of 0s.

    Raises:
        ValueError: if `a` or `b` is invalid. The methods raise it for an outcome other than 0 or
            1; under `jit` they return NaN instead.
    """

    a: Array
    b: Array
    _public_fields = "a", "b"

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        vars(self).update(a=validate_hyperparameter("a", a), b=validate_hyperparameter("b", b))

    def update(self, data: DataLike, *, sample_weight: DataLike | None = None) -> "BetaBernoulli":
        """Return the posterior.

        Args:
            data: `(N,)` outcomes.
            sample_weight: `(N,)` frequency weights.
        """
        b, a = self._to_dirichlet().update(data, sample_weight=sample_weight).concentration
        return construct_unchecked(BetaBernoulli, a=a, b=b)

    def log_predictive(self, new: DataLike) -> Array:
        """Return the log predictive probability of each outcome in `new`, separately."""
        return self._to_dirichlet().log_predictive(new)

    def log_evidence(self, data: DataLike, *, sample_weight: DataLike | None = None) -> Array:
        """Return the log marginal probability of a sequence, given as for `update`."""
        return self._to_dirichlet().log_evidence(data, sample_weight=sample_weight)

    @require_key
    def sample(self, key: Array, num_samples: int) -> Array:
        """Return `(num_samples,)` draws of the probability of a 1."""
        return self._to_dirichlet().sample(key, num_samples)[:, 1]

    def __repr__(self) -> str:
        return f"BetaBernoulli(a={self.a!s}, b={self.b!s})"

    def _to_dirichlet(self) -> DirichletCategorical:
        check_unbatched(self, self.a.shape)
        return construct_unchecked(DirichletCategorical, concentration=jnp.stack([self.b, self.a]))
