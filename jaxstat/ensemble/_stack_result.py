"""A fitted stack: the weighted sum of several predictors."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import pytree, replace, static
from jaxstat._core.table import Table, TableMixin, preserve_precision
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.learners._model import Model
from jaxstat.learners._predictor import Predictor
from jaxstat.resample import Folds


@pytree
class WeightedEnsemble(Model):
    """The weighted sum of predictors, relative to the origin of the first."""

    members: tuple[Predictor, ...]
    weights: DoubleWord
    slack: Array
    """1 minus the sum of the weights. It multiplies the origin of y, so it needs full precision."""

    def __call__(self, rows: DoubleWord) -> Array:
        return self.predict_in_batches(rows, make_executor())

    def predict_in_batches(self, rows: DoubleWord, executor: Executor) -> Array:
        origin = self.members[0].origin
        outputs = [
            member.model.predict_in_batches(rows, executor) + (member.origin - origin)[:, None]
            for member in self.members
        ]
        return self.combine_outputs(jnp.stack(outputs))

    def get_attribute(self, name: str) -> Array:
        raise AttributeError("A stack has no coefficients or importances: use one of its members.")

    def refresh_cache_key(self, rows: DoubleWord) -> Self:
        members = tuple(member._refresh_cache_key(rows) for member in self.members)
        return replace(self, members=members)

    def sum_weighted(self, outputs: Array) -> Array:
        """Return the weighted sum of the members' `(M, K, N)` outputs."""
        weights = self.weights.rounded()[:, None, None]
        return (weights * jnp.where((weights == 0) & ~jnp.isfinite(outputs), 0, outputs)).sum(0)

    def combine_outputs(self, outputs: Array) -> Array:
        """Return the ensemble's outputs. Probabilities are clipped at 0 and normalized."""
        weighted_sum = self.sum_weighted(outputs)
        if not self.members[0]._is_classifier:
            return weighted_sum - self.slack * self.members[0].origin.rounded()[:, None]
        probabilities = jnp.maximum(weighted_sum, jnp.finfo(weighted_sum.dtype).tiny ** 0.5)
        return probabilities / probabilities.sum(0, keepdims=True)


@pytree
class Stack(Predictor, TableMixin):
    """Learners fitted to all rows, and their weights."""

    error: Array
    """The stack's held-out mean squared error or misclassification rate. The weights were fitted
    to the same predictions, so it is optimistically biased."""
    member_errors: Array
    """`(M,)`: each member's error on the same rows."""
    brier_scores: Array | None
    """For classifiers, `(M + 1,)`: the loss that the weights minimize, for each member and then for
    the stack. It is the held-out squared error of the probabilities, averaged over the classes."""
    held_out_outputs: DoubleWord
    """`(M, K, N)`."""
    weight_scale: Array
    """The norm of the residuals divided by that of y, which sets the precision of `weights`."""
    folds: Folds
    member_names: tuple[str, ...] = static()
    _public_fields = "weights", "error", "member_errors"

    @property
    def weights(self) -> HostOrDeviceArray:
        """The weight of each member, `(M,)`."""
        return self.model.weights.export(self.weight_scale[..., None])

    @property
    def members(self) -> tuple[Predictor, ...]:
        """The fitted learners."""
        return self.model.members

    @property
    def held_out(self) -> HostOrDeviceArray:
        """Each member's cross-validated predictions, `(N, M)`; NaN for a row in no test set.

        Several responses, or a classifier's probabilities, add a last axis.
        """
        outputs, encoding = self.held_out_outputs, self.encoding
        if self._is_classifier:
            return jnp.moveaxis(outputs.rounded(), -1, -3)
        values = encoding.decode_responses(outputs, self.target_scale[..., None, :])
        return values.swapaxes(-1, -2) if encoding.is_single_response else values.swapaxes(-2, -3)

    @property
    @preserve_precision
    def table(self) -> Table:
        """The weight and held-out error of each member, and of the stack."""
        weights = np.asarray(self.weights, float)
        columns = {
            "weight": np.append(weights, weights.sum()),
            "held-out error": np.append(self.member_errors, self.error),
        }
        if self.brier_scores is not None:
            columns["squared error (Brier)"] = np.asarray(self.brier_scores)
        row_names = *self.member_names, "stack"
        return Table(row_names, columns, {**dict.fromkeys(columns, ".5g"), "weight": ".3f"})

    def _is_unbatched(self) -> bool:
        return not self.error.ndim

    def _get_caption(self) -> str:
        return f"Stack with {self.folds!r}"

    def __repr__(self) -> str:
        if (
            not isinstance(self.error, HostOrDeviceArray)
            or not is_concrete(self)
            or self.error.ndim
        ):
            return "Stack(...)"
        return f"{self._get_caption()}\n{self.table!r}"
