"""The state from which a sampler resumes, and the buffers for its draws."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxstat._core.pytree import allocate_zeros, pytree, static
from jaxstat._core.tracing import is_concrete
from jaxstat.mcmc._transition import Transition, clone_keys


@pytree
class SamplerState:
    """All chains after `num_steps` steps."""

    keys: Array
    """One per chain. The key of a step is derived from it and from the step's index."""
    chain_states: PyTree
    data: PyTree
    """The transition's input that is common to all chains and steps."""
    num_steps: Array | int
    transition: Transition = static()


def repeat_starts[Tree](starts: Tree, num_chains: int) -> Tree:
    """Repeat each start for one group of consecutive chains."""
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, num_chains // len(leaf), 0), starts)


@functools.partial(jax.jit, static_argnames="transition")
def _extract_draw(transition: Transition, chain_states: PyTree) -> PyTree:
    return transition.extract_draw(chain_states)


def get_segment_shapes(state: SamplerState, num_draws: int) -> PyTree:
    """Return the shapes of a segment: a buffer of consecutive draws, as `(draw, chain, ...)`."""
    draw_shapes = _extract_draw.eval_shape(state.transition, state.chain_states)
    return jax.tree.map(lambda leaf: leaf.update(shape=(num_draws, *leaf.shape)), draw_shapes)


def get_draw_shapes(state: SamplerState, num_draws: int) -> PyTree:
    """Return the shapes of `num_draws` draws, as `(chain, draw, ...)`."""
    return concatenate_segments.eval_shape([get_segment_shapes(state, num_draws)], num_draws)


def allocate_segment(state: SamplerState, num_draws: int) -> PyTree:
    """Return a segment of zeros."""
    segment = allocate_zeros(get_segment_shapes(state, num_draws))
    if not is_concrete(segment, state.keys) or jax.typeof(state.keys).sharding.mesh.empty:
        return segment
    # Chains that started under `jax.set_mesh` have the mesh in their types, which draws must match.
    return jax.device_put(segment, state.keys.sharding)


@jax.jit
def swap_chain_and_draw_axes(draws: PyTree) -> PyTree:
    """Convert between `(chain, draw, ...)` and `(draw, chain, ...)`."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), draws)


@functools.partial(jax.jit, static_argnames="max_draws")
def concatenate_segments(segments: list[PyTree], max_draws: int) -> PyTree:
    """Return the first `max_draws` draws of `segments`, as `(chain, draw, ...)`."""
    draws = jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:max_draws], *clone_keys(segments))
    return swap_chain_and_draw_axes(draws)
