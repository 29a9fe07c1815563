"""Results that predict each row by fits that did not use it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import format_repr, pytree, static
from jaxstat._core.table import Table, TableMixin
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.learners._target_encoding import TargetEncoding


@pytree
class HeldOut:
    """Each row's prediction by fits that did not use it, or NaN if there is no such fit."""

    error: Array
    """The weighted mean squared error, or misclassification rate, of the predicted rows."""
    outputs: PyTree
    """`(N, K)` probabilities, or double-word `(K, N)` responses."""
    target_scale: Array
    encoding: TargetEncoding = static()

    @property
    def predictions(self) -> HostOrDeviceArray:
        """The responses or labels. If some are NaN, labels are floats or Python objects."""
        if self.encoding.labels is None:
            return self.encoding.decode_responses(self.outputs, self.target_scale)
        labels = self.encoding.decode_labels(self.outputs.argmax(-1))
        is_missing = jnp.isnan(self.outputs[..., 0])
        if not is_concrete(is_missing):
            return jnp.where(is_missing, jnp.nan, labels)
        if not is_missing.any():
            return labels
        nullable_dtype = float if isinstance(labels, jax.Array) else object
        return np.where(is_missing, np.nan, np.asarray(labels, nullable_dtype))

    @property
    def probabilities(self) -> Array:
        """A classifier's class probabilities, `(N, K)`."""
        self.encoding.check_has_classes()
        return self.outputs

    def __repr__(self) -> str:
        return format_repr(self, "error")


@pytree
class OutOfBag(HeldOut):
    """Each row's prediction by the members that drew neither it nor a related row."""

    num_members: Array
    """`(N,)`: the number of such members."""


@pytree
class CrossValidation(HeldOut, TableMixin):
    """Each row's prediction by the fit of the fold that tests it."""

    fold_errors: Array
    converged: Array
    """Whether each fold's fit converged."""

    @property
    def table(self) -> Table:
        """One row per fold."""
        columns = {"error": self.fold_errors, "converged": self.converged}
        return self._make_table(range(len(self.fold_errors)), columns)

    def _is_unbatched(self) -> bool:
        return not self.error.ndim

    def _get_caption(self) -> str:
        return format_repr(self, "error")

    def __repr__(self) -> str:
        return format_repr(self, "error", "fold_errors")


def compute_weighted_mean(values: Array, weights: Array) -> Array:
    """Average over the last axis. Values of weight zero may be NaN."""
    return (jnp.where(weights > 0, values, 0) * weights).sum(-1) / weights.sum(-1)
