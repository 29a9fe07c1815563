"""Hot loops as chunks of constant length.

On a GPU, the host reads the predicate of every conditional and of every loop with a dynamic bound,
which stalls the device. So steps run in a loop with a constant bound, and decisions are made
between those chunks.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxstat._core.numerics.compiler_workarounds import attach_jvp, reduce_all_over_vmap

# The name scope by which `bench.gpu_program` finds the hot loops of a compiled program.
STEP_SCOPE = "step_loop"


def run_steps[State, Record](
    step: Callable[[State, Array], tuple[State, Record]], state: State, num_steps: int
) -> tuple[State, Record]:
    """Apply `step(state, index)` for each index below `num_steps`, and stack its records."""
    with jax.named_scope(STEP_SCOPE):
        return lax.scan(step, state, jnp.arange(num_steps))


def run_speculatively[Data, Result](
    function: Callable[..., Result], arguments: tuple, speculative_data: Data | None, data: Data
) -> Result:
    """Return `function(*arguments, data)`, by way of `speculative_data` where that succeeds.

    With `speculative_data` the result must be the same up to rounding, or else contain NaN.
    Derivatives are taken with `data`.
    """
    if speculative_data is None:
        return function(*arguments, data)

    def run_exactly(arguments: tuple, speculative_data: Data, data: Data) -> Result:
        return function(*arguments, data)

    def run(arguments: tuple, speculative_data: Data, data: Data) -> Result:
        result = function(*arguments, speculative_data)
        is_valid = jnp.stack([~jnp.isnan(leaf).any() for leaf in jax.tree.leaves(result)])
        return lax.cond(
            reduce_all_over_vmap(is_valid), lambda: result, lambda: function(*arguments, data)
        )

    return attach_jvp(run_exactly, run)(arguments, speculative_data, data)


def run_speculative_steps[Data, State, Record](
    step: Callable[[Data, State], tuple[State, Record]],
    state: State,
    num_steps: int,
    speculative_data: Data | None,
    data: Data,
) -> tuple[State, Record]:
    """Apply `step(data, state)` `num_steps` times, as one chunk of `run_speculatively`."""

    def run_chunk(state: State, data: Data) -> tuple[State, Record]:
        return run_steps(lambda state, _: step(data, state), state, num_steps)

    return run_speculatively(run_chunk, (state,), speculative_data, data)
