"""A fitted bag: its predictions and diagnostics."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor
from jaxstat._core.execution.memory import check_device_memory
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import construct_unchecked, format_repr, pytree
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import DataLike, HostOrDeviceArray
from jaxstat._core.validation.arguments import require_key, validate_integer
from jaxstat.ensemble._bag_members import BagMembers
from jaxstat.ensemble._held_out import OutOfBag
from jaxstat.ensemble._jackknife import MIN_MEMBERS, compute_standard_error, select_probe_rows
from jaxstat.ensemble._out_of_bag import (
    check_out_of_bag_coverage,
    compute_cumulative_errors,
    evaluate_out_of_bag,
)
from jaxstat.learners._losses import break_ties
from jaxstat.learners._permutation_importance import compute_permutation_importance
from jaxstat.learners._predictor import Predictor


@pytree
class Diversity:
    """The variation of the members' predictions, or errors, over a set of rows."""

    variance: Array
    """The members' mean variance, σ²."""
    correlation: Array
    """Their mean correlation ρ. The variance of the bag is σ²(ρ + (1 - ρ) / B)."""

    def __repr__(self) -> str:
        return format_repr(self, "variance", "correlation")


@pytree
class Bag(Predictor):
    """The members of a bag, which predict by their mean."""

    @property
    def num_members(self) -> int:
        """The number of members, B."""
        return self.model.num_members

    def predict(self, x: DataLike, *, vote: bool = False) -> HostOrDeviceArray:
        """Predict the mean response, or the label of highest mean probability.

        Args:
            vote: whether to predict the label with the most votes instead.
        """
        return self._decode(self.predict_proba(x, vote=True)) if vote else super().predict(x)

    def predict_proba(self, x: DataLike, *, vote: bool = False) -> Array:
        """Return the members' mean probabilities, `(N, K)`, or with `vote` their vote fractions.

        Raises:
            ValueError: if the members are regressors.
        """
        if not vote:
            return super().predict_proba(x)
        self.encoding.check_has_classes()
        rows = self._validate_rows(x)
        return _compute_vote_fractions(self._refresh_cache_key(rows), rows)

    def predict_members(self, x: DataLike, *, probabilities: bool = False) -> HostOrDeviceArray:
        """Return each member's predictions or probabilities, with the members on axis 0."""
        if probabilities:
            self.encoding.check_has_classes()
        rows = self._validate_rows(x, num_copies=self.num_members)
        outputs = _predict_members(self._refresh_cache_key(rows), rows)
        return outputs if probabilities else self._decode(outputs)

    def member(self, index: int) -> Predictor:
        """Return one member as a separate predictor.

        Raises:
            ValueError: if `index` is not that of a member.
        """
        model = self.model.get_model(self._validate_index(index))
        return construct_unchecked(Predictor, **vars(self) | {"model": model})

    def resample(self, index: int) -> Array:
        """Return the row weights that one member was fitted to.

        Raises:
            ValueError: if `index` is not that of a member.
        """
        return _get_resample_weights(self.model, self._validate_index(index))

    def std(self, x: DataLike) -> Array:
        """Estimate the standard error of predictions or probabilities (infinitesimal jackknife).

        Raises:
            ValueError: if the scheme's units are dependent, or there are fewer than 10 members.
        """
        rows = self._validate_rows(x)
        members: BagMembers = self.model.refresh_cache_key(rows)
        if not members.scheme._has_independent_units:
            raise ValueError(
                "The infinitesimal jackknife requires independent rows or groups, which "
                f"{members.scheme!r} does not draw. Use Grouped, with long segments as groups."
            )
        if self.num_members < MIN_MEMBERS:
            raise ValueError(
                f"std requires at least {MIN_MEMBERS} members; got {self.num_members}."
            )
        description, hint = "The Gram matrix of the resamples", "Lower num_resamples."
        check_device_memory(16 * self.num_members**2, description, hint, self.target_scale)
        variance_ratio = members.scheme._compute_variance_ratio(members.num_rows)
        errors = compute_standard_error(members, rows, variance_ratio)
        return (
            errors[0] if self.encoding.is_single_response and not self._is_classifier else errors.T
        )

    def out_of_bag(self, x: DataLike, y: DataLike) -> OutOfBag:
        """Predict each training row by the members that drew neither it nor a related row.

        Raises:
            ValueError: if `x` is not the training data, or too few rows are out of bag.
        """
        rows, targets = self._validate_training_data(x, y)
        result = evaluate_out_of_bag(self._refresh_cache_key(rows), rows, targets)
        check_out_of_bag_coverage(result.num_members, self.model)
        return result

    def out_of_bag_errors(self, x: DataLike, y: DataLike) -> Array:
        """Return the out-of-bag error of the first member, of the first two, and so on, `(B,)`."""
        self.out_of_bag(x, y)  # It raises if too few rows are out of bag.
        rows, targets = self._validate_training_data(x, y)
        return compute_cumulative_errors(self._refresh_cache_key(rows), rows, targets)

    @require_key
    def permutation_importance(
        self,
        key: Array,
        x: DataLike,
        y: DataLike,
        *,
        num_repeats: int = 5,
        out_of_bag: bool | None = None,
    ) -> Array:
        """Return the increase in error when each column is permuted, `(D,)`.

        Args:
            num_repeats: the number of permutations to average over.
            out_of_bag: whether to use the out-of-bag error; by default, if `x` is its data.

        Raises:
            ValueError: if `out_of_bag` is None and a traced `x` could be the training data.
        """
        if out_of_bag is None:
            out_of_bag = self._is_training_data(x)
            if out_of_bag and not is_concrete(x, self):
                raise ValueError("Under jit, pass out_of_bag= to say if x is the training data.")
        if not out_of_bag:
            return super().permutation_importance(key, x, y, num_repeats=num_repeats)
        num_repeats = validate_integer("num_repeats", num_repeats)
        self.out_of_bag(x, y)  # It raises if too few rows are out of bag.
        rows, targets = self._validate_training_data(x, y)
        bag, members = self._refresh_cache_key(rows), self.model
        return compute_permutation_importance(
            key, _compute_error, bag, rows, targets, num_repeats, members.executor, members.weights
        )

    def diversity(self, x: DataLike, y: DataLike | None = None) -> Diversity:
        """Return the variance and correlation of the members' predictions, or with `y` errors.

        Raises:
            ValueError: if there are fewer than 2 members or rows.
        """
        rows = self._validate_rows(x)
        num_rows = rows.high.shape[1]
        if self.num_members < 2 or num_rows < 2:
            raise ValueError("diversity requires at least 2 members and 2 rows.")
        targets = None if y is None else self.encoding.encode(y, num_rows)
        return _compute_diversity(self._refresh_cache_key(rows), rows, targets)

    def __repr__(self) -> str:
        members = self.model
        if not isinstance(members, BagMembers):
            return "Bag(...)"
        return f"Bag({members.num_members} of {type(members.models).__name__}, {members.scheme!r})"

    def _validate_index(self, index: int) -> int:
        if (index := validate_integer("index", index, 0)) >= self.num_members:
            raise ValueError(f"index is {index}, but the bag has {self.num_members} members.")
        return index

    def _is_training_data(self, x: DataLike) -> bool:
        """Compare the number of rows, and the probe rows if they are concrete."""
        if np.shape(x)[:1] != (self.model.num_rows,):
            return False
        with jax.ensure_compile_time_eval():
            is_match = _has_same_probe_rows(self.model, self._validate_rows(x, self.model.weights))
        return not is_concrete(is_match) or bool(is_match)

    def _validate_training_data(self, x: DataLike, y: DataLike) -> tuple[DoubleWord, DoubleWord]:
        num_rows, weights = self.model.num_rows, self.model.weights
        if not self._is_training_data(x):
            raise ValueError(f"x must be the {num_rows} rows that the bag was fitted to, in order.")
        return self._validate_rows(x, weights), self.encoding.encode(y, num_rows, weights)


_get_resample_weights = jax.jit(BagMembers.get_resample_weights)


@jax.jit
def _has_same_probe_rows(members: BagMembers, rows: DoubleWord) -> Array:
    probe_rows = select_probe_rows(rows, members.weights)
    return jnp.array_equal(probe_rows.high, members.probe_rows.high, equal_nan=True)


@jax.jit
def _predict_members(bag: Bag, rows: DoubleWord) -> PyTree:
    return jax.vmap(bag._postprocess, (0, None))(bag.model.predict_members(rows), rows)


@jax.jit
def _compute_vote_fractions(bag: Bag, rows: DoubleWord) -> Array:
    def compute_vote(_: Array, probabilities: Array) -> Array:
        # A member divides its vote among tied classes.
        is_maximum = probabilities == probabilities.max(0, keepdims=True)
        return is_maximum / is_maximum.sum(0, keepdims=True)

    return break_ties(bag.model.sum_over_members(compute_vote, rows) / bag.num_members, rows).T


def _compute_error(bag: Bag, rows: DoubleWord, targets: DoubleWord, executor: Executor) -> Array:
    return evaluate_out_of_bag(bag, rows, targets).error


@jax.jit
def _compute_diversity(bag: Bag, rows: DoubleWord, targets: DoubleWord | None) -> Diversity:
    center = 0 if targets is None else targets - bag.origin[:, None]
    scale = jnp.where(bag.target_scale.max() > 0, bag.target_scale.max(), 1)

    def compute_terms(_: Array, outputs: Array) -> tuple[Array, Array]:
        scaled_outputs = (outputs - center) / scale
        return scaled_outputs, scaled_outputs.var(1).sum()

    output_sums, variance_sum = bag.model.sum_over_members(compute_terms, rows)
    correlation = (output_sums.var(1).sum() / variance_sum - 1) / (bag.num_members - 1)
    return Diversity(scale**2 * variance_sum / bag.num_members, correlation)
