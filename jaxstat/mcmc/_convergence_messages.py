"""Messages that say why the convergence check failed, and in which chains and variables."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_key
from jaxstat.mcmc._config import SamplingConfig
from jaxstat.mcmc._convergence import ConvergenceReport
from jaxstat.mcmc._device_loop import derive_step_keys
from jaxstat.mcmc._diagnostic_formulas import MIN_DRAWS
from jaxstat.mcmc._state import SamplerState
from jaxstat.mcmc._transition import IndependentTransition

# A message lists at most this many chains or scalars.
MAX_LISTED_ITEMS = 10
# From this many chains on, the warning suggests nested R-hat.
MIN_CHAINS_FOR_NESTED_HINT = 256


def describe_unconverged_run(
    report: ConvergenceReport, names: Sequence[str], config: SamplingConfig, model_hint: str
) -> str:
    """Return the warning for a run of finite draws, whose scalars have `names`."""
    if config.num_superchains is None and config.num_draws < MIN_DRAWS:
        return (
            f"The convergence check needs at least {MIN_DRAWS} draws per chain: raise num_draws, "
            "or pass num_superchains to use nested R-hat."
        )
    failures = describe_failed_criteria(report, names)
    if not math.isfinite(report.max_rhat):
        return (
            f"{failures} Check that the kernel updates every parameter, and list in fixed those "
            "that are constant by design."
        )
    hint = "Try a larger num_warmup, num_draws or thin."
    if config.max_draws is not None:
        hint = (
            f"The run stopped at {config.num_draws:,} draws, with num_warmup={config.num_warmup:,} "
            f"and thin={config.thin:,}: raise max_draws."
        )
    has_many_chains = config.num_chains >= MIN_CHAINS_FOR_NESTED_HINT
    if config.num_superchains is None and has_many_chains and (report.outlying_scalars < 0).all():
        hint += " R-hat needs long chains: for many short ones, pass num_superchains."
    return f"{failures} {hint} {model_hint}"


def describe_failed_criteria(report: ConvergenceReport, names: Sequence[str]) -> str:
    """Describe each failed criterion of a host `report` on the scalars `names`."""
    sentences = [] if report.is_finite else ["Some values are NaN or infinite."]
    if report.is_stuck.any():
        stuck_names = [names[index] for index in np.flatnonzero(report.is_stuck).tolist()]
        sentences.append(f"The chains never move in {_format_list(stuck_names)}.")
    if outlier_message := describe_outlying_chains(np.asarray(report.outlying_scalars), names):
        sentences.append(outlier_message)
    rhat_name, ess_name = (names[int(index)] for index in report.worst_scalars)
    if report.max_rhat > report.rhat_limit:
        sentences.append(
            f"The chains disagree: R-hat is {report.max_rhat:.4f} for {rhat_name}, above the "
            f"limit of {report.rhat_limit:.4g}."
        )
    if report.min_ess < report.ess_limit:
        sentences.append(
            f"The ESS is {report.min_ess:,.0f} for {ess_name}, below the limit of "
            f"{report.ess_limit:,.0f}."
        )
    return " ".join(sentences)


def describe_outlying_chains(scalar_indices: np.ndarray, names: Sequence[str]) -> str:
    """List the chains whose entry in `scalar_indices` is an index into `names`, or return ""."""
    chain_indices = np.flatnonzero(scalar_indices >= 0).tolist()
    if not chain_indices:
        return ""
    scalar_names = [names[index] for index in np.unique(scalar_indices[chain_indices])]
    return (
        f"{len(chain_indices):,} of {len(scalar_indices):,} chains are far from the others in "
        f"{_format_list(scalar_names)}: chain {_format_list(chain_indices)}."
    )


def describe_nonfinite_chains(
    num_finite: Mapping[str, np.ndarray], config: SamplingConfig, initial_state: SamplerState
) -> str:
    """List the chains with NaN or infinite draws, with the variables and the first such steps.

    Args:
        num_finite: for each variable, each chain's number of draws before a non-finite one.
        initial_state: an earlier state, from which steps that were not stored are replayed.
    """
    first_nonfinite = np.stack(list(num_finite.values())).min(0).astype(int)
    order = np.argsort(first_nonfinite, kind="stable")
    chain_indices = order[first_nonfinite[order] < config.num_draws].tolist()
    is_independent = isinstance(initial_state.transition, IndependentTransition)

    def describe_chain(chain_index: int) -> str:
        draw_index = first_nonfinite[chain_index]
        names = [name for name, counts in num_finite.items() if counts[chain_index] == draw_index]
        step = config.num_warmup + (draw_index + 1) * config.thin
        last_finite_step = step - config.thin if draw_index else 0
        is_exact = step == last_finite_step + 1
        if not is_exact and is_independent and initial_state.num_steps <= last_finite_step:
            step = int(
                _find_nonfinite_step(initial_state, chain_index, step, config.executor.local)
            )
            is_exact = True
        stage = "in warm-up" if step <= config.num_warmup else f"draw {draw_index}"
        return (
            f"chain {chain_index} in {_format_list(names)}, first {'at' if is_exact else 'by'} "
            f"step {step} ({stage})"
        )

    descriptions = [describe_chain(index) for index in chain_indices[:MAX_LISTED_ITEMS]]
    if remaining_indices := chain_indices[MAX_LISTED_ITEMS:]:
        descriptions.append(f"chain {_format_list(remaining_indices)}")
    return (
        f"Draws are NaN or infinite in {len(chain_indices):,} of {config.num_chains:,} chains: "
        f"{'; '.join(descriptions)}. Check the model, its start and the data."
    )


def _format_list(items: Sequence[object]) -> str:
    """Join the first `MAX_LISTED_ITEMS` items, and count the others."""
    num_omitted = len(items) - MAX_LISTED_ITEMS
    suffix = f" and {num_omitted:,} more" if num_omitted > 0 else ""
    return ", ".join(map(str, items[:MAX_LISTED_ITEMS])) + suffix


@functools.partial(jax.jit, static_argnames="executor")
def _find_nonfinite_step(
    initial: SamplerState, chain_index: Array, max_step: Array, executor: Executor
) -> Array | int:
    """Replay one chain, and return the number of steps after which its draw is first non-finite."""
    transition = initial.transition
    keys, chain_states = jax.tree.map(
        lambda leaf: leaf[chain_index][None], (initial.keys, initial.chain_states)
    )

    def should_continue(state: SamplerState) -> Array:
        leaves = jax.tree.leaves(transition.extract_draw(state.chain_states))
        is_finite = jnp.stack(
            [jnp.isfinite(leaf).all() for leaf in leaves if not is_key(leaf)]
        ).all()
        # The start is not a draw, and may contain non-finite placeholders.
        return (state.num_steps < max_step) & (is_finite | (state.num_steps == initial.num_steps))

    def take_step(state: SamplerState) -> SamplerState:
        step_keys = derive_step_keys(keys, jnp.asarray(state.num_steps))
        chain_states, _ = transition.step(step_keys, state.chain_states, initial.data, executor)
        return replace(state, chain_states=chain_states, num_steps=state.num_steps + 1)

    state = replace(initial, keys=None, chain_states=chain_states, data=None)
    return jax.lax.while_loop(should_continue, take_step, state).num_steps
