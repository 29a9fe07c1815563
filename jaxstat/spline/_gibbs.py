"""Sampling of a spline's full posterior."""

import functools
from collections.abc import Sequence
from os import PathLike

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.data.partitioning import RowPartitioner
from jaxstat._core.execution import derive_item_keys, make_executor
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import require_key
from jaxstat._core.validation.arrays import validate_float_array
from jaxstat._core.validation.frames import get_column_names
from jaxstat._core.validation.input_schema import attach_schema
from jaxstat.mcmc._checkpoint import Checkpoint
from jaxstat.mcmc._config import SamplingConfig, validate_config
from jaxstat.mcmc._state import SamplerState, repeat_starts
from jaxstat.mcmc._stopping import run_chains
from jaxstat.mcmc._transition import IndependentTransition
from jaxstat.spline._basis import BSpline, get_basis_sizes, make_basis_from_data
from jaxstat.spline._diagonalization import DiagonalizedModel, build_diagonalized_model, grow_model
from jaxstat.spline._knots import DEFAULT_DEGREE
from jaxstat.spline._posterior import Posterior
from jaxstat.spline._prior import PriorLike
from jaxstat.spline._problem import SplineOptions, SplineProblem
from jaxstat.spline._sweep import ChainState, initialize_chain, record_draw, run_sweep
from jaxstat.spline._validation import build_problem

DEFAULT_NUM_CHAINS = 32
DEFAULT_NUM_WARMUP = 200


@require_key
def gibbs(
    key: Array,
    x: DataLike,
    y: DataLike,
    *,
    num_basis: int | Sequence[int] | None = None,
    basis: BSpline | Sequence[BSpline] | None = None,
    prior: PriorLike = "roughness",
    tau: ArrayLike | None = None,
    noise_variance: DataLike | None = None,
    sample_weight: DataLike | None = None,
    num_chains: int = DEFAULT_NUM_CHAINS,
    num_superchains: int | None = None,
    num_warmup: int = DEFAULT_NUM_WARMUP,
    num_draws: int | None = None,
    thin: int = 1,
    num_stored: int | None = None,
    target_ess: float | None = None,
    target_rhat: float | None = None,
    max_draws: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Posterior:
    """Sample the model of `spline.fit`, including τ and the noise variance unless they are fixed.

    The noise standard deviation is half-Cauchy, with y's standard deviation as its scale. So is
    each √τ, with the scale at which a curve from the prior is as large as y.

    Args:
        key: the random key.
        x, y: as in `spline.fit`, for one response.
        num_basis, basis, prior, tau, noise_variance, sample_weight: as in `spline.fit`.
        num_chains, num_superchains, num_warmup, thin, num_stored: as in `mcmc.run`.
        num_draws: per chain. By default an eager run is extended until it has converged.
        target_ess, target_rhat, max_draws, checkpoint, memory_budget: as in `mcmc.run`.
        mesh: the devices to divide the chains among; an axis named "row" shards the rows.

    Returns:
        The draws, with the diagnostics of a run and the predictions of a fit.

    Raises:
        ValueError: as `spline.fit` and `mcmc.run` do, and if `y` has several columns.
    """
    executor = make_executor(key, x, y, mesh=mesh, memory_budget=memory_budget, shard="both")
    config = validate_config(
        executor,
        num_chains=num_chains,
        num_superchains=num_superchains,
        num_warmup=num_warmup,
        num_draws=num_draws,
        thin=thin,
        num_stored=num_stored,
        target_ess=target_ess,
        target_rhat=target_rhat,
        max_draws=max_draws,
        column_names=get_column_names(x),
    )
    partitioner = RowPartitioner.for_executor(executor, allow_streaming=False)
    options = SplineOptions(num_basis, basis, prior, tau, noise_variance)
    problem, store = build_problem(x, y, options, sample_weight, partitioner), None
    if checkpoint is not None:
        local_rows = [
            None if value is None else validate_float_array("x", partitioner.get_local_rows(value))
            for value in (x, y, sample_weight, noise_variance, tau)
        ]
        identity = "spline", key, _get_model_identity(options, problem), config.get_identity()
        store = Checkpoint(checkpoint, identity, executor, local_rows)
    model = build_diagonalized_model(problem)
    if options.is_growable:
        model = grow_model(model, prior)
    if store is not None:
        model = _restore_model(store, model, problem, has_default_basis=basis is None)
    return attach_schema(sample_posterior(key, model, config, store), x)


def _get_model_identity(options: SplineOptions, problem: SplineProblem) -> tuple[object, ...]:
    """Return the options whose leaves identify a checkpoint."""
    priors = jax.tree.map(
        lambda prior: prior if isinstance(prior, str) else np.asarray(prior), options.prior
    )
    return options.basis, list(get_basis_sizes(problem.bases)), priors


def _restore_model(
    checkpoint: Checkpoint,
    model: DiagonalizedModel,
    problem: SplineProblem,
    has_default_basis: bool,
) -> DiagonalizedModel:
    """Return the model stored in `checkpoint`, which for a new checkpoint is `model`.

    The chain states are in its coordinates, whose signs could differ on other hardware.
    """
    stored = checkpoint.initialize((replace(model, problem=None), model.problem.bases))
    if isinstance(stored, DiagonalizedModel):
        # Format 1 has no bases, and its default knots were uniform.
        stored = stored, _make_uniform_bases(problem) if has_default_basis else problem.bases
    model, bases = stored
    return replace(model, problem=replace(problem, bases=bases, penalty=model.reduced.penalty))


def _make_uniform_bases(problem: SplineProblem) -> tuple[BSpline, ...]:
    return tuple(
        make_basis_from_data(problem.rows[j], problem.weights, size, DEFAULT_DEGREE, "uniform")[0]
        for j, size in enumerate(get_basis_sizes(problem.bases))
    )


def sample_posterior(
    key: Array,
    model: DiagonalizedModel,
    config: SamplingConfig,
    checkpoint: Checkpoint | None = None,
) -> Posterior:
    """Run `gibbs` on validated input."""
    num_terms, num_functions = len(model.terms), len(model.reduced.penalty.transform)
    itemsize = get_float_dtype().itemsize
    bytes_per_draw = (num_functions + num_terms + 1) * itemsize
    config = config.validate_memory(bytes_per_draw, (key, model.problem.rows))
    # With several terms, a sweep factorizes a dense matrix.
    bytes_per_chain = (4 * num_functions if num_terms > 1 else 32) * num_functions * itemsize
    transition = IndependentTransition(run_sweep, record_draw, bytes_per_chain)
    keys, chain_states = _initialize_chains(
        key, replace(model, problem=None), config.num_starts, config.num_chains
    )
    state = SamplerState(keys, chain_states, model, 0, transition)
    return run_chains(Posterior, state, config, checkpoint)


@functools.partial(jax.jit, static_argnames=("num_starts", "num_chains"))
def _initialize_chains(
    key: Array, model: DiagonalizedModel, num_starts: int, num_chains: int
) -> tuple[Array, ChainState]:
    start_key, chain_key = jax.random.split(key)
    starts = jax.vmap(initialize_chain, (0, None))(derive_item_keys(start_key, num_starts), model)
    return derive_item_keys(chain_key, num_chains), repeat_starts(starts, num_chains)
