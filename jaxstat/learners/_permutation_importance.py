"""The increase in a predictor's error when one column is permuted (Breiman, 2001)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.execution import Executor
from jaxstat._core.numerics.double_word import DoubleWord


@jax.jit(static_argnames=("compute_error", "num_repeats", "executor"))
def compute_permutation_importance[Fitted](
    key: Array,
    compute_error: Callable[[Fitted, DoubleWord, DoubleWord, Executor], Array],
    predictor: Fitted,
    rows: DoubleWord,
    targets: DoubleWord,
    num_repeats: int,
    executor: Executor,
    weights: Array | None = None,
) -> Array:
    """Return the `(D,)` mean increases in `compute_error(predictor, rows, targets, executor)`.

    Both loops are sequential, because each call of `compute_error` uses the whole executor.
    """
    num_columns, num_rows = rows.high.shape
    is_unused = jnp.zeros(num_rows, bool) if weights is None else weights == 0
    used_first = jnp.argsort(is_unused)

    def compute_repeat(key: Array) -> Array:
        # Rows of positive weight exchange values only with each other.
        order = jax.random.permutation(key, num_rows)
        order = jnp.zeros_like(order).at[used_first].set(order[jnp.argsort(is_unused[order])])

        def compute_permuted_error(column: Array) -> Array:
            def permute_column(values: Array) -> Array:
                return values.at[column].set(values[column][order], mode="drop")

            return compute_error(predictor, jax.tree.map(permute_column, rows), targets, executor)

        # The last index is out of bounds, so it gives the error without permutation.
        return lax.map(compute_permuted_error, jnp.arange(num_columns + 1))

    errors = lax.map(compute_repeat, jax.random.split(key, num_repeats)).mean(0)
    return errors[:-1] - errors[-1]
