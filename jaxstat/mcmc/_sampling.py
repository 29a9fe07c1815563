"""`mcmc.run`: sample with a user's kernel."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxstat._core.execution import derive_item_keys, make_executor
from jaxstat._core.pytree import compute_digest, count_bytes, tree_index, tree_unflatten_like
from jaxstat._core.table import flatten_by_name
from jaxstat._core.tracing import is_concrete, is_eager, is_key
from jaxstat._core.user_code.callables import StaticValue, compute_fingerprint
from jaxstat._core.validation.arguments import require_key
from jaxstat.mcmc._checkpoint import Checkpoint, Snapshot
from jaxstat.mcmc._config import SamplingConfig, validate_config
from jaxstat.mcmc._gibbs import select_constant_entries
from jaxstat.mcmc._kernel_validation import (
    get_shapes,
    trace_function,
    trace_kernel,
    validate_pytree,
)
from jaxstat.mcmc._loop import advance_chains
from jaxstat.mcmc._result import Run, make_element_masks
from jaxstat.mcmc._state import SamplerState, repeat_starts
from jaxstat.mcmc._stopping import run_chains
from jaxstat.mcmc._transition import IndependentTransition


@require_key
def run(
    key: Array,
    kernel: Callable[[Array, PyTree, PyTree], PyTree],
    start: PyTree | Callable[[Array], PyTree],
    *,
    data: PyTree = None,
    keep: Callable[[PyTree], PyTree] | None = None,
    fixed: str | Sequence[str] | None = None,
    num_chains: int = 64,
    num_superchains: int | None = None,
    num_warmup: int = 500,
    num_draws: int | None = None,
    thin: int = 1,
    num_stored: int | None = None,
    target_ess: float | None = None,
    target_rhat: float | None = None,
    max_draws: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Run:
    """Run a Markov kernel on many chains, and warn if they have not converged.

    Args:
        key: a random key. The random numbers of chain `i` do not depend on `num_chains`.
        kernel: `(key, state, data) -> state` for one chain, for example from `mcmc.gibbs`.
        start: one state for all chains, or `key -> state`, which is called once per superchain.
        data: a pytree of arrays that is passed to the kernel. New values do not recompile.
        keep: `state -> draw`. By default the state is stored.
        fixed: names of variables or elements, as `summary` prints them, that are constant by
            design. Entries for which an `mcmc.gibbs` kernel has no conditional need not be named.
        num_chains: the number of chains.
        num_superchains: the number of groups of consecutive chains that share a start, for nested
            R-hat. By default every chain has its own start.
        num_warmup: the number of initial steps that are discarded.
        num_draws: the number of draws per chain. By default it is 1,000, and outside `jit` the run
            then extends itself until it converges: its steps become warm-up, and `thin` is raised.
        thin: the number of steps per draw.
        num_stored: store only this many draws per chain, and running summaries of all of them.
        target_ess: double the draws until every scalar has this ESS.
        target_rhat: double the draws until no scalar has a larger R-hat.
        max_draws: the limit for a run that extends itself, counted at the initial `thin`. By
            default it is 100 times the initial draws, or 16 times with a target.
        checkpoint: a directory to which the run is saved periodically, and from which it resumes.
        mesh: devices among which the chains are sharded.
        memory_budget: the bytes of workspace for one batch of chains.

    Returns:
        The draws and their diagnostics.

    Raises:
        ValueError: if an option is invalid, `kernel` changes the shape of the state, the draws
            exceed the device's memory, or `checkpoint` belongs to another run.
    """
    if not callable(kernel):
        raise ValueError("kernel must be a function of (key, state, data), as mcmc.gibbs returns.")
    data = validate_pytree("data", data)
    config = validate_config(
        make_executor(key, data, mesh=mesh, memory_budget=memory_budget),
        num_chains=num_chains,
        num_superchains=num_superchains,
        num_warmup=num_warmup,
        num_draws=num_draws,
        thin=thin,
        num_stored=num_stored,
        target_ess=target_ess,
        target_rhat=target_rhat,
        max_draws=max_draws,
    )
    if callable(start):
        start_fn, state_shapes = trace_function(start, key)
        start = None
    else:
        start = validate_pytree("start", start)
        start_fn, state_shapes = None, get_shapes(start)
    static_kernel, state_shapes = trace_kernel(key, kernel, state_shapes, data)
    record_fn, draw_shapes = (
        (None, state_shapes) if keep is None else trace_function(keep, state_shapes)
    )
    if not (variable_shapes := _get_variable_shapes(draw_shapes)):
        raise ValueError(
            f"{'start' if keep is None else 'The result of keep'} must contain a numeric array to "
            f"store and diagnose, but is {draw_shapes}."
        )
    config = config.validate_memory(
        count_bytes(draw_shapes), (key, data), count_bytes(state_shapes)
    )
    fixed_names = _validate_fixed(fixed, kernel, state_shapes, variable_shapes)
    config = dataclasses.replace(config, fixed=fixed_names)

    dtypes = tuple(leaf.dtype for leaf in jax.tree.leaves(state_shapes))
    initialize = functools.partial(
        _initialize_chains, start=start, start_fn=start_fn, dtypes=dtypes
    )
    keys, chain_states = initialize(key, num_starts=config.num_starts, num_chains=config.num_chains)
    transition = IndependentTransition(static_kernel, record_fn)
    state = SamplerState(keys, chain_states, data, 0, transition)

    def take_first_step() -> tuple[PyTree, PyTree]:
        """Call all the user's functions, so that the jaxpr identifies what they compute."""
        keys, chain_states = initialize(jax.random.key(0), num_starts=1, num_chains=1)
        chain_states = jax.vmap(static_kernel, (0, 0, None))(keys, chain_states, data)
        return chain_states, transition.extract_draw(chain_states)

    if is_concrete(key, start, data):
        config.executor.processes.check_same_function(take_first_step)
    if checkpoint is None:
        return run_chains(Run, state, config)
    program = _identify_program(take_first_step) if is_eager(key, start, data) else None
    inputs = key, start, data, config.get_identity(), program
    is_reproduced = functools.partial(_is_snapshot_reproduced, state, config)
    return run_chains(
        Run,
        state,
        config,
        Checkpoint(checkpoint, inputs, config.executor, is_reproduced=is_reproduced),
    )


def _get_variable_shapes(draw_shapes: PyTree) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a draw's arrays by name, without any random keys."""
    return {
        name: leaf.shape
        for name, leaf in flatten_by_name(draw_shapes, "state").items()
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    }


def _validate_fixed(
    fixed: str | Sequence[str] | None,
    kernel: Callable,
    state_shapes: PyTree,
    variable_shapes: dict[str, tuple[int, ...]],
) -> tuple[str, ...]:
    """Return the names in `fixed`, and those of the variables that `kernel` never updates."""
    names = () if fixed is None else (fixed,) if isinstance(fixed, str) else tuple(fixed)
    make_element_masks(names, variable_shapes)  # Raises on an unknown name before any sampling.
    constant_names = flatten_by_name(select_constant_entries(kernel, state_shapes), "state")
    return *names, *(name for name in variable_shapes if name in constant_names)


@functools.partial(jax.jit, static_argnames=("start_fn", "dtypes", "num_starts", "num_chains"))
def _initialize_chains(
    key: Array,
    start: PyTree,
    start_fn: StaticValue | None,
    dtypes: tuple[np.dtype, ...],
    num_starts: int,
    num_chains: int,
) -> tuple[Array, PyTree]:
    """Return the chains' keys, and their states from `start_fn` or else from `start`."""
    start_key, chain_key = jax.random.split(key)
    starts = jax.vmap(start_fn or (lambda _: start))(derive_item_keys(start_key, num_starts))
    leaves = [
        leaf if is_key(leaf) else jnp.asarray(leaf, dtype)
        for leaf, dtype in zip(jax.tree.leaves(starts), dtypes, strict=True)
    ]
    keys = derive_item_keys(chain_key, num_chains)
    return keys, repeat_starts(tree_unflatten_like(starts, leaves), num_chains)


def _identify_program(function: Callable[[], PyTree]) -> PyTree:
    """Return the jaxpr and constants of `function`, and its result if it has a host callback."""
    jaxpr_text, constants = compute_fingerprint(function)
    has_callback = re.search("(pure|io)_callback", jaxpr_text)
    return jaxpr_text, constants, function() if has_callback else None


def _is_snapshot_reproduced(
    state: SamplerState, config: SamplingConfig, step: int, snapshot: Snapshot
) -> bool:
    """Whether sampling from `state` gives the first stored draw of `snapshot`, or its states."""
    has_all_draws = config.num_stored is None
    is_too_long = config.max_draws is None and step > config.num_steps
    if is_too_long or (has_all_draws and snapshot.summary is not None):
        return False

    def replay(num_steps: int) -> tuple[SamplerState, PyTree]:
        return advance_chains(state, config.executor, num_warmup=num_steps - 1, num_draws=1, thin=1)

    draws_per_stored_draw = config.num_draws // (config.num_stored or config.num_draws)
    num_warmup, thin = snapshot.num_warmup or config.num_warmup, snapshot.thin or config.thin
    first_draw_step = num_warmup + draws_per_stored_draw * thin
    segments = [*snapshot.segments, snapshot.open_segment if has_all_draws else None]
    first_segment = next((leaves for leaves in segments if leaves and len(leaves[0])), None)
    if first_segment is None or step < first_draw_step:
        replayed_state, _ = replay(step)
        actual, expected = replayed_state.chain_states, snapshot.chain_states
    else:
        _, draws = replay(first_draw_step)
        actual, expected = tree_index(draws, np.s_[:, 0]), tree_index(first_segment, 0)
    return compute_digest(jax.tree.leaves(actual)) == compute_digest(expected)
