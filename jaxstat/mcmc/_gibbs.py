"""A Gibbs kernel from a model's conditional distributions."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
from jax import Array
from jaxtyping import PyTree

type Block = str | tuple[str, ...]
type State = Mapping[str, PyTree]
type ConditionalSampler = Callable[[Array, State, PyTree], PyTree]


def gibbs(conditionals: Mapping[Block, ConditionalSampler]) -> Callable[..., dict[str, PyTree]]:
    """Make a kernel that samples each block of the state in turn, given the others.

    Args:
        conditionals: for each name in the state, which is a dict, a function
            `(key, state, data) -> value`. A tuple of names is one block, whose function returns a
            dict or a tuple in that order.

    Returns:
        A kernel `(key, state, data) -> state` for `mcmc.run`.

    Raises:
        ValueError: if `conditionals` is not a non-empty dict of functions.
    """
    if not isinstance(conditionals, Mapping) or not conditionals:
        raise ValueError("conditionals must be a dict of name: (key, state, data) -> value.")
    for block, sample_block in conditionals.items():
        if not callable(sample_block):
            raise ValueError(f"conditionals[{block!r}] must be a function of (key, state, data).")
    return GibbsKernel(tuple(conditionals.items()))


@dataclasses.dataclass(frozen=True)
class GibbsKernel:
    """One systematic scan over the blocks."""

    conditionals: tuple[tuple[Block, ConditionalSampler], ...]

    def __call__(self, key: Array, state: State, data: PyTree = None) -> dict[str, PyTree]:
        keys = jax.random.split(key, len(self.conditionals))
        state = dict(state)
        for block_key, (block, sample_block) in zip(keys, self.conditionals, strict=True):
            if missing_names := [name for name in _get_names(block) if name not in state]:
                raise ValueError(
                    f"start has no value for {missing_names}, which has a conditional."
                )
            value = sample_block(block_key, state, data)
            state = state | _name_values(block, value)
        return state


def select_constant_entries(kernel: Callable, state: PyTree) -> dict[str, PyTree]:
    """Return the entries of `state` that have no conditional, if `kernel` is from `gibbs`."""
    if not isinstance(kernel, GibbsKernel):
        return {}
    updated_names = {name for block, _ in kernel.conditionals for name in _get_names(block)}
    return {name: value for name, value in state.items() if name not in updated_names}


def _get_names(block: Block) -> tuple[str, ...]:
    return block if isinstance(block, tuple) else (block,)


def _name_values(block: Block, value: PyTree) -> dict[str, PyTree]:
    if not isinstance(block, tuple):
        return {block: value}
    if isinstance(value, Mapping) and set(value) == set(block):
        return dict(value)
    if isinstance(value, Mapping) or not hasattr(value, "__len__") or len(value) != len(block):
        raise ValueError(f"The conditional of {block} must return one value for each name.")
    return dict(zip(block, value, strict=True))
