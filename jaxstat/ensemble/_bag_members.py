"""The members of a bag, and maps and sums over them."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, map_items
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static, tree_index, tree_unflatten_like
from jaxstat._core.tracing import get_float_dtype
from jaxstat.learners._model import Model
from jaxstat.resample import Scheme


class MemberFit(NamedTuple):
    model: Model
    counts: Array
    converged: Array


class OutOfBagMoments(NamedTuple):
    """Statistics of each training row's outputs, over the members for which it is out of bag."""

    num_members: Array
    mean: Array
    mean_square: Array


@pytree
class BagMembers(Model):
    """Models and the resamples that they were fitted to. It predicts by their mean."""

    models: PyTree
    """A `Model` with a leading axis for the members, and None in the fields that they share."""
    shared_values: dict[str, PyTree]
    counts: Array | None
    """`(B, N)`: how often each member drew each row; None if a format 1 file lacks them."""
    copies: Array | None
    """`(N,)`: the units that each row's weight is divided into. More than one only in format 1."""
    scheme: Scheme
    weights: Array | None
    probe_rows: DoubleWord
    """A sample of the training rows. It identifies them, and gives `Bag.std` its prior."""
    converged: Array
    num_members: int = static()
    num_rows: int = static()
    executor: Executor = static()

    def store_fits(self, fits: MemberFit) -> Self:
        """Return a copy that contains `fits`, which have a leading axis for the members."""
        names = fits.model._shared_fields
        return replace(
            self,
            shared_values={name: tree_index(getattr(fits.model, name), 0) for name in names},
            models=replace(fits.model, **dict.fromkeys(names)),
            counts=fits.counts,
            converged=fits.converged.all(),
        )

    def get_model(self, member: Array | int) -> Model:
        return replace(tree_index(self.models, member), **self.shared_values)

    def get_counts(self, member: Array) -> Array:
        if self.counts is None:
            raise ValueError(
                "This bag was saved in format 1 with an RBG key, which does not determine its "
                "resamples. It can predict; for anything else, fit it again."
            )
        return jnp.asarray(self.counts)[member].astype(get_float_dtype())

    def scale_counts(self, counts: Array) -> Array:
        """Return the row weights of a resample with `counts`."""
        if self.copies is None or self.weights is None:
            return counts
        return counts * (self.weights / jnp.maximum(self.copies, 1))

    def get_resample_weights(self, member: Array) -> Array:
        return self.scale_counts(self.get_counts(member))

    def mark_out_of_bag(self, member: Array) -> Array:
        """Return a mask of the rows that are unrelated to every row of a member's resample."""
        return ~self.scheme._mark_in_bag(self.get_resample_weights(member) > 0)

    def standardize_counts(self, member: Array) -> Array:
        """Return a member's centered counts, scaled so that independent units have variance 1."""
        copies = jnp.ones(self.num_rows, int) if self.copies is None else self.copies
        return self.scheme._standardize_counts(self.get_counts(member), copies)

    def predict_member(self, member: Array, rows: DoubleWord) -> Array:
        return self.get_model(member).predict_in_batches(rows, self.executor)

    def predict_members(self, rows: DoubleWord) -> Array:
        """Return every member's outputs, `(B, K, N)`."""
        return map_items(
            lambda member: self.predict_member(member, rows),
            self.num_members,
            self.executor,
            description="members' predictions",
        )

    def sum_over_members[Result](
        self, function: Callable[[Array, Array], Result], rows: DoubleWord
    ) -> Result:
        """Return the sum of `function(member, outputs)` over the members."""
        return map_items(
            lambda member: function(member, self.predict_member(member, rows)),
            self.num_members,
            self.executor,
            sum_results=True,
        )

    def compute_out_of_bag_moments(self, rows: DoubleWord, center: Array) -> OutOfBagMoments:
        """Return the moments of the outputs minus `center`, for the training `rows`."""

        def compute_terms(member: Array, outputs: Array) -> tuple[Array, Array, Array]:
            is_out_of_bag = self.mark_out_of_bag(member)
            differences = jnp.where(is_out_of_bag[None], outputs - center, 0)
            return is_out_of_bag.astype(int), differences, differences**2

        counts, sums, sums_of_squares = self.sum_over_members(compute_terms, rows)
        return OutOfBagMoments(counts, sums / counts[None], sums_of_squares / counts[None])

    def __call__(self, rows: DoubleWord) -> Array:
        return self.sum_over_members(lambda _, outputs: outputs, rows) / self.num_members

    def predict_in_batches(self, rows: DoubleWord, executor: Executor) -> Array:
        return self(rows)

    def refresh_cache_key(self, rows: DoubleWord) -> Self:
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), self.models)
        if (refreshed := shapes.refresh_cache_key(rows)) is shapes:
            return self
        return replace(self, models=tree_unflatten_like(refreshed, self.models))

    def has_converged(self) -> Array:
        return self.converged

    def get_attribute(self, name: str) -> Array:
        get_attributes = jax.vmap(lambda member: self.get_model(member).get_attribute(name))
        return get_attributes(jnp.arange(self.num_members)).mean(0)
