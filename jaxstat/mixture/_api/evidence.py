"""The marginal likelihood of a Gaussian mixture."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_concrete
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arguments import require_key, validate_integer, warn_convergence
from jaxstat._core.validation.input_schema import match_input, remove_schema
from jaxstat.mcmc._config import SamplingConfig, validate_config
from jaxstat.mcmc._convergence import MAX_RHAT, MIN_ESS
from jaxstat.mixture._api.default_prior import check_default_prior, fit_best_pilot
from jaxstat.mixture._api.prior import Prior, check_prior, derive_prior_from_fit, validate_prior
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import validate_input
from jaxstat.mixture._gaussian.covariance_structures import (
    CovarianceType,
    check_covariance,
    estimate_model_bytes,
)
from jaxstat.mixture._gaussian.redundancy import build_retained_dataset, reject_traced_redundancy
from jaxstat.mixture._gibbs.target import PosteriorTarget
from jaxstat.mixture._selection.bridge_sampling import NUM_GROUPS
from jaxstat.mixture._selection.evidence import EVIDENCE_HINT, Evidence, EvidenceEstimator

NUM_CHAINS, NUM_WARMUP, NUM_DRAWS, DEFAULT_THIN = 64, 500, 64, 8
# The limit on the log-likelihood's R-hat for an explicit `num_draws`, which may make R-hat noisy.
RELAXED_MAX_RHAT = 1.1


@require_key
def log_evidence(
    key: Array,
    x: DataLike,
    num_components: int,
    *,
    covariance: CovarianceType = "full",
    prior: Prior | None = None,
    sample_weight: DataLike | None = None,
    missing: bool | None = None,
    num_chains: int = NUM_CHAINS,
    num_warmup: int = NUM_WARMUP,
    num_draws: int | None = None,
    thin: int = DEFAULT_THIN,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
) -> Evidence:
    """Estimate the log marginal likelihood of the model that `gibbs` samples.

    An eager run extends itself, to at most 16 times its length, until the estimate has converged;
    if it has not, the call warns. Constant and linearly dependent columns are omitted.

    Args:
        key, x, num_components, covariance, sample_weight, missing, num_warmup: as in `gibbs`.
        prior: by default `Prior.from_data(x)`, which does not depend on `num_components`.
        num_chains: a multiple of 16.
        num_draws: draws per chain. By default 64, and the log-likelihood must then reach an R-hat
            of 1.01 and an ESS of 400.
        thin: sweeps per draw.
        mesh: devices that divide the chains.
        memory_budget: bytes of workspace for one batch.

    Returns:
        The estimate and its standard error.

    Raises:
        ValueError: if an argument is invalid.
    """
    validated = validate_input(match_input(x, prior), sample_weight, missing)
    validated.check_integer_weights()
    validated.check_observed_columns()
    num_components = validate_integer("num_components", num_components)
    check_covariance(covariance)
    rows, dim = validated.rows, validated.rows.shape[1]
    executor = make_executor(key, rows, mesh=mesh, memory_budget=memory_budget)
    config = validate_evidence_config(
        executor, num_chains=num_chains, num_warmup=num_warmup, num_draws=num_draws, thin=thin
    )
    config.validate_memory(estimate_model_bytes(covariance, num_components, dim), (key, rows))
    if prior is not None:
        check_prior(prior, covariance, num_components, dim)
        prior = remove_schema(prior)

    dataset, redundancy = build_retained_dataset(validated, covariance, prior)
    if prior is None:
        check_default_prior(validated, dataset, num_components, covariance)
        prior = derive_prior_from_fit(fit_best_pilot(validated, dataset, covariance), dataset)
    elif redundancy is not None:
        prior = redundancy.marginalize_prior(prior)
    dataset = reject_traced_redundancy(dataset, covariance, prior)
    estimator = make_evidence_estimator(
        key, dataset, prior, covariance, num_components, num_components, config
    )
    while estimator.can_extend():
        estimator.extend()
    evidence = estimator.evidence
    if is_concrete(evidence) and not evidence.converged:
        warn_convergence(
            f"The log evidence, {evidence.value:.1f}, has not converged. {EVIDENCE_HINT}"
        )
    return evidence


def validate_evidence_config(
    executor: Executor,
    *,
    num_chains: int = NUM_CHAINS,
    num_warmup: int = NUM_WARMUP,
    num_draws: int | None = NUM_DRAWS,
    thin: int = DEFAULT_THIN,
) -> SamplingConfig:
    """Return the sizes of one stage, and the limits on its log-likelihood's R-hat and ESS."""
    if validate_integer("num_chains", num_chains) % NUM_GROUPS:
        raise ValueError(f"num_chains must be a multiple of {NUM_GROUPS}, not {num_chains}.")
    config = validate_config(
        executor,
        num_chains=num_chains,
        num_warmup=num_warmup,
        num_draws=NUM_DRAWS if num_draws is None else validate_integer("num_draws", num_draws, 4),
        thin=thin,
    )
    if num_draws is None:
        return dataclasses.replace(config, target_rhat=MAX_RHAT, target_ess=MIN_ESS)
    return dataclasses.replace(config, target_rhat=RELAXED_MAX_RHAT, target_ess=0.0)


def make_evidence_estimator(
    key: Array,
    dataset: Dataset,
    prior: Prior,
    covariance: str,
    num_components: int,
    padded_num_components: int,
    config: SamplingConfig,
) -> EvidenceEstimator:
    """Run the first stage. Estimators with equal `padded_num_components` share their programs."""
    padded_prior = validate_prior(prior, covariance, padded_num_components, dataset.dim)
    concentration = _mask_padding(padded_prior.concentration, num_components)
    padded_prior = replace(padded_prior, concentration=concentration)
    target: PosteriorTarget = PosteriorTarget(dataset, prior, padded_prior, config.num_warmup)
    return EvidenceEstimator(key, target, config)


@jax.jit
def _mask_padding(concentration: Array, num_active: Array) -> Array:
    return jnp.where(jnp.arange(len(concentration)) < num_active, concentration, 0)
