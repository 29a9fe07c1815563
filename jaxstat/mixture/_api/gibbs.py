"""The public calls of the Gibbs sampler."""

import dataclasses
import os

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.execution import make_executor
from jaxstat._core.execution.compilation import open_precompiler
from jaxstat._core.pytree import replace
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arguments import check_type, require_key, validate_integer
from jaxstat._core.validation.frames import get_column_names
from jaxstat._core.validation.input_schema import (
    attach_schema,
    copy_schema,
    match_input,
    set_schema,
)
from jaxstat.mcmc._checkpoint import Checkpoint
from jaxstat.mcmc._config import validate_config
from jaxstat.mcmc._stopping import run_chains
from jaxstat.mixture._api.default_prior import check_default_prior, fit_pilot
from jaxstat.mixture._api.model_options import FixedArgument, validate_model_options
from jaxstat.mixture._api.posterior import Posterior
from jaxstat.mixture._api.prior import Prior, derive_prior_from_fit, validate_prior
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.conversion import validate_model
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceType,
    estimate_model_bytes,
)
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.fixed_parameters import validate_fixed
from jaxstat.mixture._gaussian.redundancy import (
    build_retained_dataset,
)
from jaxstat.mixture._gibbs.chains import build_sampler_state, precompile_run
from jaxstat.mixture._gibbs.sweep import run_sweep

# By default the chains have this many draws in all, within these bounds per chain.
DEFAULT_TOTAL_DRAWS, DEFAULT_DRAW_BOUNDS = 64_000, (1000, 2000)


@require_key
def gibbs(
    key: Array,
    x: DataLike,
    num_components: int,
    *,
    covariance: CovarianceType | None = None,
    prior: Prior | None = None,
    sample_weight: DataLike | None = None,
    labels: DataLike | None = None,
    fixed: FixedArgument = None,
    missing: bool | None = None,
    num_chains: int = 32,
    num_superchains: int | None = None,
    num_warmup: int = 500,
    num_draws: int | None = None,
    thin: int = 1,
    start: GaussianMixture | None = None,
    num_stored: int | None = None,
    target_ess: float | None = None,
    target_rhat: float | None = None,
    max_draws: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Posterior:
    """Sample a mixture's posterior on many chains, and warn if they have not converged.

    The chains have dispersed starts and jump between the modes that any of them finds, so each mode
    receives its posterior mass. Columns that are constant or linear in earlier ones are not
    sampled: the draws give them a small fixed variance, as `fit` does.

    Args:
        key: a random key.
        x: `(N, D)`, or `(N,)` for one column.
        num_components: K.
        covariance: the covariance type; by default that of `start`, or else "full".
        prior: by default `Prior.from_data(x, num_components)`.
        sample_weight: `(N,)` integer frequencies of the rows.
        labels, fixed, missing: as in `em`. With several starts, the first gives the fixed values.
        num_chains, num_warmup: the number of chains, and of discarded sweeps in each.
        num_superchains: the number of groups of chains that share a start, for nested R-hat.
        num_draws: draws per chain. By default 2,000, decreasing to 1,000 from 32 to 64 chains, and
            an eager run then extends itself until it has converged, as in `mcmc.run`.
        thin: sweeps per stored draw.
        start: one mixture, or a batch with one per chain or superchain. It disables the jumps.
        num_stored, target_ess, target_rhat, max_draws, checkpoint: as in `mcmc.run`.
        mesh: devices that divide the chains, and along an axis named "row" the rows.
        memory_budget: bytes of workspace for one batch of chains.

    Returns:
        The relabeled draws, with their diagnostics.

    Raises:
        ValueError: if an argument is invalid, or the draws would exceed the device's memory.
    """
    num_components = validate_integer("num_components", num_components)
    x = match_input(x, start, prior)
    executor = make_executor(key, x, mesh=mesh, memory_budget=memory_budget, shard="both")
    validated = validate_input(x, sample_weight, missing, labels, num_components, executor)
    validated.check_integer_weights()
    validated.check_observed_columns()
    draws_per_chain = DEFAULT_TOTAL_DRAWS // validate_integer("num_chains", num_chains)
    config = validate_config(
        executor,
        num_chains=num_chains,
        num_superchains=num_superchains,
        num_warmup=num_warmup,
        num_draws=num_draws,
        default_num_draws=int(np.clip(draws_per_chain, *DEFAULT_DRAW_BOUNDS)),
        thin=thin,
        num_stored=num_stored,
        target_ess=target_ess,
        target_rhat=target_rhat,
        max_draws=max_draws,
        column_names=get_column_names(x) or getattr(start, "names", None),
    )
    dim = validated.rows.shape[1]
    model = validate_model_options(num_components, covariance, prior, start, fixed, dim, config)
    draw_bytes = estimate_model_bytes(model.covariance, num_components, dim)
    config = config.validate_memory(draw_bytes, (key, validated.rows))
    store = None
    if checkpoint is not None:
        identity = "mixture", key, *model.get_identity(), config.get_identity()
        local_rows = validated.rows, validated.weights, validated.labels
        store = Checkpoint(checkpoint, identity, executor, local_rows)

    dataset, redundancy = build_retained_dataset(validated, model.covariance, model.prior)
    model = model.marginalize(redundancy)
    # A checkpoint stores the default prior, whose rounding could differ on other hardware.
    needs_prior = prior is None and not (store and store.is_initialized)
    if needs_prior:
        check_default_prior(validated, dataset, num_components, model.covariance)
    with open_precompiler() as precompile:
        if mesh is None and store is None and model.is_first_eager_run(key, dataset, config):
            target = model.build_target(dataset, config)
            precompile_run(precompile, key, target, model.starts, config)
        if needs_prior:
            pilot = fit_pilot(dataset, num_components, model.covariance, mesh)
            model = dataclasses.replace(model, prior=derive_prior_from_fit(pilot, dataset))
    if store is not None:
        model = dataclasses.replace(model, prior=store.initialize(model.prior))

    state = build_sampler_state(key, model.build_target(dataset, config), model.starts, config)
    posterior = run_chains(Posterior, state, config, store)
    requires_float64 = attach_schema(posterior.draws, x).requires_float64
    draws = set_schema(posterior.draws, config.column_names, requires_float64)
    return replace(posterior, draws=draws)


@require_key
def sweep(
    key: Array,
    model: GaussianMixture,
    x: DataLike,
    prior: Prior,
    *,
    covariance: CovarianceType | None = None,
    sample_weight: DataLike | None = None,
    labels: DataLike | None = None,
    fixed: FixedArgument = None,
    missing: bool | None = None,
) -> GaussianMixture:
    """Run one Gibbs sweep: sample the labels and missing values given `model`, then the model.

    Args:
        key: a random key.
        model: the current state of the chain.
        x, prior, sample_weight, labels, fixed, missing: as in `gibbs`.
        covariance: the covariance type; by default that of `model`.

    Returns:
        The next state of the chain.

    Raises:
        ValueError: if an argument is invalid.
    """
    check_type("model", model, GaussianMixture)
    x, num_components = match_input(x, model, prior), model.num_components
    validated = validate_input(x, sample_weight, missing, labels, num_components)
    validated.check_integer_weights()
    current = validate_model("model", model, covariance, validated.rows.shape[1])
    fixed_parameters = validate_fixed(fixed, current, current.covariance, num_components, model.dim)
    if fixed_parameters is not None:
        current = fixed_parameters.apply(current)
    broadcast_prior = validate_prior(prior, current.covariance, num_components, model.dim)
    result = run_sweep(key, current, build_dataset(validated), broadcast_prior, fixed_parameters)
    return copy_schema(result.model, model)
