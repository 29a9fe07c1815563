"""The base class of fitted functions."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.execution import Executor, map_rows
from jaxstat._core.numerics.double_word import DoubleWord


class Model:
    """A fitted function from `(D, N)` rows to `(K, N)` outputs. Subclasses are pytrees."""

    _shared_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that do not depend on the resample, which a bag stores once."""

    def __call__(self, rows: DoubleWord) -> Array:
        raise NotImplementedError

    @property
    def requires_exact_rows(self) -> bool:
        """Whether float64 and int64 rows must be passed as `ExactDoubleWord`."""
        return False

    def refresh_cache_key(self, rows: DoubleWord) -> "Model":
        """Key any user-defined code on its current trace. Without such code, return `self`."""
        return self

    def has_converged(self) -> Array:
        """Return whether the fit converged to finite values."""
        return jnp.asarray(True)

    def predict_in_batches(self, rows: DoubleWord, executor: Executor) -> Array:
        """Return `self(rows)`, computed in blocks of rows."""
        return map_rows(self, rows, executor)

    def get_attribute(self, name: str) -> Array:
        """Return an attribute that only some models have, such as `slopes` or `importances`."""
        if not hasattr(self, name):
            raise AttributeError(f"A {type(self).__name__} has no {name}.")
        return getattr(self, name)


def is_all_finite(tree: PyTree) -> Array:
    """Return whether no leaf of `tree` contains NaN or infinity."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()
