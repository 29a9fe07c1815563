"""Many sums of an elementwise function as one GPU kernel."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxstat._core.numerics.compiler_workarounds import attach_jvp

# XLA reduces an axis of up to 16,384 elements in one block, with a thread for every 16. Beyond 256
# threads, each has too few registers for many sums, so such an axis is split if this divides it.
NUM_TILES = 4
TILED_LENGTHS = range(4096 + NUM_TILES, 16_384 + 1, NUM_TILES)
MAX_UNTILED_VALUES = 24


def sum_terms[Inputs](compute_terms: Callable[[Inputs], list[Array]], inputs: Inputs) -> Array:
    """Sum each of `compute_terms(inputs)` over the last axis, and stack the sums on that axis.

    `inputs` is a tree of arrays that broadcast together. `compute_terms` must be elementwise, and
    must return zeros when all its inputs are zero.

    XLA's cost model charges for a value once for each use, so it writes values with many uses to
    memory. It does not look inside a reducer, so the terms are computed there: a partial result is
    one element that has not been evaluated, and the sums over all its other elements.
    """
    leaves, structure = jax.tree.flatten(inputs)
    num_inputs = len(leaves)

    @jax.jit
    def evaluate(values: Sequence[Array]) -> list[Array]:
        return compute_terms(jax.tree.unflatten(structure, values))

    def sum_directly(values: list[Array]) -> Array:
        return jnp.stack([term.sum(-1) for term in evaluate(values)], -1)

    def merge(left: list[Array], right: list[Array]) -> list[Array]:
        terms = evaluate(right[:num_inputs])
        sums = zip(left[num_inputs:], right[num_inputs:], terms, strict=True)
        return [*left[:num_inputs], *(first + (second + term) for first, second, term in sums)]

    def sum_in_reducer(values: list[Array]) -> Array:
        terms = jax.eval_shape(evaluate, [jax.ShapeDtypeStruct((), v.dtype) for v in values])
        *shape, length = values[0].shape
        if length in TILED_LENGTHS and num_inputs + len(terms) > MAX_UNTILED_VALUES:
            return sum_in_reducer([value.reshape(*shape, NUM_TILES, -1) for value in values]).sum(
                -2
            )
        # Adding negative zero is the identity in IEEE arithmetic, so the compiler removes it.
        operands = values + [jnp.full(values[0].shape, -0.0, terms[0].dtype)] * len(terms)
        zeros = [np.zeros((), operand.dtype) for operand in operands]
        results = lax.reduce(operands, zeros, merge, (values[0].ndim - 1,))
        last_terms = evaluate(results[:num_inputs])
        return jnp.stack(list(map(jnp.add, results[num_inputs:], last_terms)), -1)

    return attach_jvp(sum_directly, sum_in_reducer)(list(jnp.broadcast_arrays(*leaves)))
