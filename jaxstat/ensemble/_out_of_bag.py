"""Out-of-bag predictions and errors of a predictor whose model is `BagMembers`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.tracing import is_concrete
from jaxstat.ensemble._bag_members import BagMembers
from jaxstat.ensemble._held_out import OutOfBag, compute_weighted_mean
from jaxstat.learners._losses import compute_losses
from jaxstat.learners._predictor import Predictor
from jaxstat.resample import Sequential

# An out-of-bag error must be based on at least this fraction of the rows.
MIN_SCORED_FRACTION = 0.05
# The minimum ratio of the scored rows' mean weight to the mean weight of all rows.
MIN_RELATIVE_WEIGHT = 2 / 3


@jax.jit
def evaluate_out_of_bag(bag: Predictor, rows: DoubleWord, targets: DoubleWord) -> OutOfBag:
    """Predict and score the training rows."""
    num_members, outputs, _ = bag.model.compute_out_of_bag_moments(rows, jnp.zeros(()))
    return OutOfBag(
        error=_compute_error(bag, rows, targets, num_members, outputs),
        outputs=bag._postprocess(outputs, rows),
        target_scale=bag.target_scale,
        encoding=bag.encoding,
        num_members=num_members,
    )


class _RunningTotals(NamedTuple):
    num_members: Array
    output_sums: Array


@jax.jit
def compute_cumulative_errors(bag: Predictor, rows: DoubleWord, targets: DoubleWord) -> Array:
    """Return the out-of-bag error of the first b members, for each b."""
    members: BagMembers = bag.model

    def add_member(totals: _RunningTotals, member: Array) -> tuple[_RunningTotals, Array]:
        is_out_of_bag, outputs = (
            members.mark_out_of_bag(member),
            members.predict_member(member, rows),
        )
        num_members = totals.num_members + is_out_of_bag
        sums = totals.output_sums + jnp.where(is_out_of_bag[None], outputs, 0)
        error = _compute_error(bag, rows, targets, num_members, sums / num_members[None])
        return _RunningTotals(num_members, sums), error

    initial = _RunningTotals(jnp.zeros(members.num_rows, int), jnp.zeros_like(targets.high))
    _, errors = jax.lax.scan(add_member, initial, jnp.arange(members.num_members))
    return errors


def _compute_error(
    bag: Predictor, rows: DoubleWord, targets: DoubleWord, num_members: Array, outputs: Array
) -> Array:
    losses = compute_losses(outputs, targets - bag.origin[:, None], rows, bag._is_classifier)
    weights = 1.0 if bag.model.weights is None else bag.model.weights
    return compute_weighted_mean(losses, jnp.where(num_members > 0, weights, 0))


def check_out_of_bag_coverage(num_members: Array, members: BagMembers) -> None:
    """Raise `ValueError` if too few rows, or too little weight, are out of bag for any member."""
    if not is_concrete(num_members, members.weights):
        return
    weights = np.ones(members.num_rows) if members.weights is None else np.asarray(members.weights)
    is_scored = np.asarray(num_members)[weights > 0] > 0
    row_fraction = is_scored.mean()
    weight_fraction = np.average(is_scored, weights=weights[weights > 0].astype(float))
    if (
        row_fraction >= MIN_SCORED_FRACTION
        and weight_fraction >= MIN_RELATIVE_WEIGHT * row_fraction
    ):
        return
    hint = "Use a scheme that leaves more rows out, more members, or cross_validate."
    if isinstance(members.scheme, Sequential):
        hint = 'Draw fewer events, with Sequential(first, last, fraction="uniqueness") or less.'
    raise ValueError(
        f"Only {is_scored.sum()} of {len(is_scored)} rows are out of bag for any member, with "
        f"{weight_fraction:.0%} of the weight. {hint}"
    )
