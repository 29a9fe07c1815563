"""Formulas for the variance of an average and the accuracy of a vote. All broadcast over arrays."""

import contextlib
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc
from jax.scipy.stats import binom

from jaxstat._core.tracing import get_float_dtype, is_concrete
from jaxstat._core.types import ArrayLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import check_option
from jaxstat._core.validation.arrays import check_values, validate_float_array

__all__ = ["variance_of_mean", "vote_accuracy", "vote_bounds", "vote_threshold"]


def variance_of_mean(sigma: ArrayLike, rho: ArrayLike, num_members: ArrayLike) -> Array:
    """Return σ²(ρ + (1 - ρ) / N), the variance of the mean of N correlated members.

    Args:
        sigma: the square root of the members' mean variance.
        rho: their mean correlation.
        num_members: N.

    Raises:
        ValueError: if `rho` is below -1 / (N - 1), which no correlation matrix allows.
    """
    variance = _evaluate_in_float64(
        _compute_variance_of_mean,
        _validate_range("sigma", sigma, 0, np.inf),
        _validate_range("rho", rho, -1, 1),
        _validate_counts("num_members", num_members, 1),
    )
    requirement = "at least 0: rho must be at least -1 / (num_members - 1)"
    check_values("The variance", variance, lambda v: v >= 0, requirement)
    return variance


def vote_bounds(
    p: ArrayLike, num_members: ArrayLike, num_classes: ArrayLike = 2
) -> tuple[Array, Array]:
    """Bound the probability that the true class gets strictly the most votes.

    Args:
        p: the accuracy of each independent voter.
        num_members: the number of voters.
        num_classes: the number of classes.

    Returns:
        The probability of more than half of the votes, which is sufficient, and that of more than
        1 / `num_classes` of them, which is necessary.
    """
    return _evaluate_in_float64(_compute_bounds, *_validate_vote(p, num_members, num_classes))


def vote_accuracy(
    p: ArrayLike,
    num_members: ArrayLike,
    num_classes: ArrayLike = 2,
    *,
    errors: Literal["even", "one"] = "even",
) -> Array:
    """Return the accuracy of a plurality vote of independent voters, with ties broken at random.

    Args:
        p, num_members, num_classes: as for `vote_bounds`.
        errors: "even" distributes wrong votes uniformly over the other classes. "one" gives them
            all to a single class, which is the worst case.

    Raises:
        ValueError: if `num_members` or `num_classes` is traced.
    """
    check_option("errors", errors, ("even", "one"))
    accuracy, voter_counts, class_counts = _validate_vote(p, num_members, num_classes)
    if not is_concrete(voter_counts, class_counts):
        raise ValueError("num_members and num_classes must be static arguments under jit.")
    class_counts = class_counts if errors == "even" else np.full(class_counts.shape, 2)
    voter_counts, class_counts = np.broadcast_arrays(voter_counts, class_counts)
    tables = [
        _build_plurality_table(int(n), int(k))
        for n, k in zip(voter_counts.flat, class_counts.flat, strict=True)
    ]
    max_length = max((len(table.probabilities) for table in tables), default=1)
    win_probabilities = np.ones((len(tables), max_length))
    for row, table in zip(win_probabilities, tables, strict=True):
        row[: len(table.probabilities)] = table.probabilities
    return _evaluate_in_float64(
        _compute_accuracy,
        accuracy,
        voter_counts,
        np.reshape([table.min_votes for table in tables], voter_counts.shape),
        win_probabilities.reshape(*voter_counts.shape, max_length),
    )


def vote_threshold(p: ArrayLike, num_classes: ArrayLike = 2) -> Array:
    """Return p / (p - 1/k)², the approximate number of voters from which a vote beats one voter.

    It is infinite where `p` is at most 1/k, for k classes.
    """
    accuracy, _, class_counts = _validate_vote(p, 1, num_classes)
    return _evaluate_in_float64(_compute_threshold, accuracy, class_counts)


def _validate_range(name: str, value: ArrayLike, lower: float, upper: float) -> HostOrDeviceArray:
    array = validate_float_array(name, value)
    check_values(name, array, lambda a: (a >= lower) & (a <= upper), f"from {lower} to {upper}")
    return array


def _validate_counts(name: str, value: ArrayLike, minimum: int) -> HostOrDeviceArray:
    array, requirement = validate_float_array(name, value), f"an integer of at least {minimum}"
    check_values(name, array, lambda n: (n >= minimum) & (n % 1 == 0), requirement)
    return array


def _validate_vote(
    p: ArrayLike, num_members: ArrayLike, num_classes: ArrayLike
) -> tuple[HostOrDeviceArray, HostOrDeviceArray, HostOrDeviceArray]:
    return (
        _validate_range("p", p, 0, 1),
        _validate_counts("num_members", num_members, 1),
        _validate_counts("num_classes", num_classes, 2),
    )


def _evaluate_in_float64[Result](
    formula: Callable[..., Result], *arrays: HostOrDeviceArray
) -> Result:
    """Use float64 for concrete values, since binomial terms cancel, and round the result."""
    output_dtype = get_float_dtype()
    precision = jax.enable_x64() if is_concrete(arrays) else contextlib.nullcontext()
    with precision, jax.numpy_rank_promotion("allow"):
        return _evaluate_and_round(formula, output_dtype, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate_and_round[Result](
    formula: Callable[..., Result], output_dtype: np.dtype, *arrays: Array
) -> Result:
    result = formula(*(array.astype(get_float_dtype()) for array in arrays))
    return jax.tree.map(lambda value: value.astype(output_dtype), result)


def _compute_variance_of_mean(sigma: Array, rho: Array, num_members: Array) -> Array:
    factor = rho + (1 - rho) / num_members
    # At the minimum of rho, rounding error must not make the variance negative.
    return sigma**2 * jnp.where(jnp.abs(factor) < 1e-7 * -rho, 0, factor)


def _compute_binomial_tail(votes: Array, p: Array, num_members: Array) -> Array:
    """Return the probability of more than `votes` correct votes."""
    is_possible = votes < num_members
    return jnp.where(is_possible, betainc(votes + 1, jnp.maximum(num_members - votes, 1), p), 0)


def _compute_bounds(p: Array, num_members: Array, num_classes: Array) -> tuple[Array, Array]:
    p, num_members, num_classes = jnp.broadcast_arrays(p, num_members, num_classes)
    return (
        _compute_binomial_tail(num_members // 2, p, num_members),
        _compute_binomial_tail(num_members // num_classes, p, num_members),
    )


def _compute_accuracy(
    p: Array, num_members: Array, min_votes: Array, win_probabilities: Array
) -> Array:
    votes = min_votes[..., None] + jnp.arange(win_probabilities.shape[-1])
    terms = binom.pmf(votes, num_members[..., None], p[..., None]) * win_probabilities
    return terms.sum(-1) + _compute_binomial_tail(votes[..., -1], p, num_members)


def _compute_threshold(p: Array, num_classes: Array) -> Array:
    # The comparison is in float32, whose nearest value to 1/3 exceeds that of float64.
    is_informative = p.astype(np.float32) > (1 / num_classes).astype(np.float32)
    return jnp.where(is_informative, p / (p - 1 / num_classes) ** 2, jnp.inf)


class _PluralityTable(NamedTuple):
    min_votes: int
    """The minimum number of votes with which the true class can win."""
    probabilities: np.ndarray
    """Its probability of winning with `min_votes + i` votes, which is 1 beyond the table."""


@functools.lru_cache(maxsize=4096)
def _build_plurality_table(num_members: int, num_classes: int) -> _PluralityTable:
    """Tabulate the probability that the true class wins, given its number of votes.

    The other classes' votes are Poisson counts conditioned on their sum. Each probability is thus
    one coefficient of a product of generating functions, which a Fourier transform extracts.
    """
    from scipy.stats import poisson

    num_wrong_classes, radius = num_classes - 1, int(10 * np.sqrt(num_members)) + 30
    min_votes, fft_size = -(-num_members // num_classes), 2 * radius
    max_votes = max(min(num_members // 2, min_votes + radius), min_votes)
    probabilities = []
    for num_correct in range(min_votes, max_votes + 1):
        num_wrong = num_members - num_correct
        # Counts more than `radius` from their mean have negligible probability, so they may alias.
        votes = np.arange(fft_size) + max(num_wrong // num_wrong_classes - radius, 0)
        pmf = poisson.pmf(votes, num_wrong / num_wrong_classes)
        fewer_transform, at_most_transform, full_transform = (
            np.fft.fft(np.roll(pmf * mask, votes[0]))
            for mask in (votes < num_correct, votes <= num_correct, True)
        )
        # Sum over the true class's rank in a random order of the classes, which breaks ties.
        plurality_transform, power = np.zeros_like(full_transform), np.ones_like(full_transform)
        for _ in range(num_classes):
            plurality_transform = plurality_transform * at_most_transform + power
            power = power * fewer_transform
        joint = np.fft.ifft(plurality_transform)[num_wrong % fft_size].real
        marginal = np.fft.ifft(full_transform**num_wrong_classes)[num_wrong % fft_size].real
        probabilities.append(joint / marginal / num_classes)
    return _PluralityTable(min_votes, np.clip(probabilities, 0, 1))
