"""The stopping rules of a run: a fixed length, extension until convergence, or a target."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import is_eager
from jaxstat.mcmc._checkpoint import Checkpoint
from jaxstat.mcmc._config import MAX_STEPS, SamplingConfig
from jaxstat.mcmc._convergence import ConvergenceReport
from jaxstat.mcmc._loop import SamplingLoop, SummarizeSegment, advance_chains
from jaxstat.mcmc._online_moments import OnlineMoments, OnlineSummary
from jaxstat.mcmc._result import Run
from jaxstat.mcmc._state import SamplerState

# An extension multiplies `thin` by the estimated requirement times this margin, within the bounds.
THIN_GROWTH_MARGIN, THIN_GROWTH_BOUNDS = 1.5, (2, 10)
# Its warm-up is this multiple of the steps so far, so that an adaptive transition adapts again.
WARMUP_GROWTH_FACTOR = 1.5


def run_chains[Result: Run](
    result_type: type[Result],
    state: SamplerState,
    config: SamplingConfig,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """Sample from the initial `state` as `config` specifies, and warn if it has not converged."""
    if not is_eager(state):
        if config.has_target or config.num_stored is not None:
            raise ValueError(
                "target_ess, target_rhat and num_stored cannot be used under jit or vmap."
            )
        state, draws = advance_chains(
            state,
            config.executor,
            num_warmup=config.num_warmup,
            num_draws=config.num_draws,
            thin=config.thin,
        )
        run = result_type._postprocess(state, draws, config)._diagnose()
    elif config.has_target:
        run = _run_to_target(result_type, state, config, checkpoint)
    else:
        run = _run_to_convergence(result_type, state, config, checkpoint)
    run._warn_if_not_converged(state)
    return run


def _run_to_target[Result: Run](
    result_type: type[Result],
    state: SamplerState,
    config: SamplingConfig,
    checkpoint: Checkpoint | None,
) -> Result:
    """Double `num_draws` until the diagnostics meet the targets, or it reaches `max_draws`."""
    loop = _make_loop(state, config, checkpoint)
    max_draws = max(config.max_draws or 0, loop.num_started_draws)
    while True:
        # If a resumed run is beyond this length, it has already missed the targets there.
        if config.num_draws >= loop.num_started_draws:
            run = result_type._postprocess(*loop.advance_to(config.num_draws), config)._diagnose()
            if config.num_draws == max_draws or not _needs_more_draws(run):
                return run
            del run
        config = dataclasses.replace(config, num_draws=min(2 * config.num_draws, max_draws))


def _run_to_convergence[Result: Run](
    result_type: type[Result],
    state: SamplerState,
    config: SamplingConfig,
    checkpoint: Checkpoint | None,
) -> Result:
    """Raise `num_warmup` and `thin` until the run converges, as far as `max_draws` allows.

    The draws keep their shape, so an extension compiles nothing and needs no more memory.
    """
    max_thin = config.thin * (config.max_draws or config.num_draws) // config.num_draws
    config = _restore_extension(config, checkpoint)
    while True:
        state = replace(state, data=state.transition.set_num_warmup(state.data, config.num_warmup))
        run = _run_fixed_length(result_type, state, config, checkpoint)
        num_warmup = math.ceil(WARMUP_GROWTH_FACTOR * config.num_steps)
        max_thin = min(max_thin, (MAX_STEPS - num_warmup) // config.num_draws)
        if config.thin >= max_thin or not _needs_more_draws(run):
            return run
        processes = config.executor.processes
        growth = processes.all_gather_object(_estimate_thin_growth(run.convergence))[0]
        thin = min(growth * config.thin, max_thin)
        state, config = (
            run.sampler_state,
            dataclasses.replace(config, num_warmup=num_warmup, thin=thin),
        )
        del run
        if checkpoint is not None:
            checkpoint.discard_segments()


def _restore_extension(config: SamplingConfig, checkpoint: Checkpoint | None) -> SamplingConfig:
    """Return `config` with the `num_warmup` and `thin` to which a saved run extended itself."""
    snapshot = None if checkpoint is None else checkpoint.snapshot
    if snapshot is None or snapshot.num_warmup is None or snapshot.thin is None:
        return config
    restored = dataclasses.replace(config, num_warmup=snapshot.num_warmup, thin=snapshot.thin)
    if restored != config and not config.is_self_extending:
        raise ValueError(
            "The checkpoint belongs to a run that extended itself: omit num_draws to resume it, or "
            "pass another directory as checkpoint."
        )
    return restored


def _needs_more_draws(run: Run) -> bool:
    """Whether, in the primary process, the check fails in a way that a longer run could fix."""
    should_extend = not run.converged and math.isfinite(run.max_rhat)
    return run.plan.executor.processes.all_gather_object(should_extend)[0]


def _estimate_thin_growth(report: ConvergenceReport) -> int:
    """Return a factor for `thin`. ESS and 1 / (R-hat² - 1) are proportional to a run's length."""
    report = jax.device_get(report)
    with np.errstate(divide="ignore", over="ignore"):
        rhat_factor = (report.max_rhat**2 - 1) / (report.rhat_limit**2 - 1)
        required_factor = np.fmax(rhat_factor, report.ess_limit / report.min_ess)
    return math.ceil(np.clip(THIN_GROWTH_MARGIN * required_factor, *THIN_GROWTH_BOUNDS))


def _run_fixed_length[Result: Run](
    result_type: type[Result],
    state: SamplerState,
    config: SamplingConfig,
    checkpoint: Checkpoint | None,
) -> Result:
    """Advance `state` to `config.num_steps`, and diagnose the draws."""
    summarize_segment = None
    if config.num_stored is not None:
        stored_indices = (
            np.arange(1, config.num_stored + 1) * config.num_draws // config.num_stored - 1
        )
        summarize_segment = functools.partial(
            _summarize_segment, result_type, state, config, stored_indices
        )
    loop = _make_loop(state, config, checkpoint, summarize_segment)
    state, draws = loop.advance_to(config.num_draws)
    reference, moments = loop.progress.summary or (None, None)
    del loop  # Its segments are a second copy of the draws.
    run = result_type._postprocess(state, draws, config, reference)
    del draws
    return replace(run, online_moments=moments)._diagnose()


def _make_loop(
    state: SamplerState,
    config: SamplingConfig,
    checkpoint: Checkpoint | None,
    summarize_segment: SummarizeSegment | None = None,
) -> SamplingLoop:
    return SamplingLoop(
        state,
        config.executor,
        num_warmup=config.num_warmup - int(state.num_steps),
        num_draws=config.num_draws,
        thin=config.thin,
        checkpoint=checkpoint,
        summarize_segment=summarize_segment,
    )


def _summarize_segment(
    result_type: type[Run],
    state: SamplerState,
    config: SamplingConfig,
    stored_indices: np.ndarray,
    summary: OnlineSummary | None,
    draws: PyTree,
    first_index: int,
) -> tuple[OnlineSummary, PyTree]:
    """Add `draws` to `summary`, and select those of them that are in `stored_indices`."""
    if summary is None:
        summary = OnlineSummary(result_type._compute_reference(state, draws, config), {})
    variables = result_type._postprocess(state, draws, config, summary.reference)._get_variables()
    num_draws = next(iter(variables.values())).shape[1]
    split_index = int(np.clip(config.num_draws // 2 - first_index, 0, num_draws))
    moments = {
        name: (summary.moments.get(name) or OnlineMoments.empty_like(values)).update(
            values, split_index
        )
        for name, values in variables.items()
    }
    indices = stored_indices - first_index
    stored_draws = tree_index(draws, np.s_[:, indices[(indices >= 0) & (indices < num_draws)]])
    return OnlineSummary(summary.reference, moments), stored_draws
