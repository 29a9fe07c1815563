"""`select` by marginal likelihood, with one prior per covariance type."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import replace, tree_index
from jaxstat._core.tracing import get_float_dtype
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.mixture._api.default_prior import check_default_prior
from jaxstat.mixture._api.evidence import make_evidence_estimator, validate_evidence_config
from jaxstat.mixture._api.posterior import NUM_PREDICTIVE_DRAWS
from jaxstat.mixture._api.prior import Prior, check_prior, derive_prior_from_fit
from jaxstat.mixture._data.dataset import Dataset
from jaxstat.mixture._data.validation import ValidatedInput
from jaxstat.mixture._gaussian.conversion import merge_mixtures
from jaxstat.mixture._gaussian.covariance_structures import COVARIANCE_TYPES, estimate_model_bytes
from jaxstat.mixture._gaussian.distribution import GaussianMixture
from jaxstat.mixture._gaussian.redundancy import Redundancy, drop_redundant_columns, find_redundancy
from jaxstat.mixture._gibbs.relabeling import flatten_draws
from jaxstat.mixture._selection.evidence import EVIDENCE_HINT, Evidence, EvidenceEstimator
from jaxstat.mixture._selection.grid_search import (
    Candidate,
    CandidateResult,
    find_best_candidate,
    search_grid,
)

# An estimate need not converge if, allowing for standard errors, it is far below the best.
NEGLIGIBLE_NATS, NUM_STANDARD_ERRORS = 5, 3
# A less probable candidate is omitted from the averaged density.
MIN_PROBABILITY = 1e-6


class EvidenceComparison(NamedTuple):
    results: dict[Candidate, CandidateResult]
    evidences: dict[Candidate, Evidence]
    priors: dict[str, Prior]
    averaged_density: GaussianMixture


def compare_evidences(
    key: Array,
    validated_input: ValidatedInput,
    dataset: Dataset,
    candidates: list[Candidate],
    prior: Prior | None,
    executor: Executor,
    *,
    thorough: bool,
) -> EvidenceComparison:
    """Fit the candidates, and estimate their evidences for the same nonredundant columns."""
    validated_input.check_integer_weights()
    config, max_size = validate_evidence_config(executor), candidates[-1][0]
    draw_bytes = sum(estimate_model_bytes(name, max_size, dataset.dim) for _, name in candidates)
    config.validate_memory(draw_bytes, (key, validated_input.rows))
    for size, covariance in candidates:
        if prior is None:
            check_default_prior(validated_input, dataset, size, covariance)
        else:
            check_prior(prior, covariance, size, dataset.dim)
    # The fits determine the default prior, which must not depend on `key`.
    results = search_grid(jax.random.key(0), dataset, candidates, executor, thorough=thorough)

    types = [name for name in COVARIANCE_TYPES if (max_size, name) in results]
    # The first type has the most redundant columns.
    redundancy = find_redundancy(validated_input, dataset, types[0], prior)
    priors: dict[str, Prior] = {}
    marginal_priors: dict[str, Prior] = {}
    for name in types:
        marginal = redundancy and replace(redundancy, covariance=name)
        if prior is None:
            marginal_priors[name] = default = _derive_prior(results, name, dataset, marginal)
            priors[name] = default if marginal is None else marginal.restore_prior(default)
        else:
            marginal_priors[name] = prior if marginal is None else marginal.marginalize_prior(prior)
            priors[name] = prior
    if redundancy is not None:
        dataset = drop_redundant_columns(validated_input, redundancy)

    estimators = {
        (size, name): make_evidence_estimator(
            jax.random.fold_in(key, index),
            dataset,
            marginal_priors[name],
            name,
            size,
            results[size, name].padded_num_components,
            config,
        )
        for index, (size, name) in enumerate(candidates)
    }
    _extend_estimates(estimators)
    density = _average_draws(estimators)
    return EvidenceComparison(
        results,
        {candidate: estimator.evidence for candidate, estimator in estimators.items()},
        priors,
        density if redundancy is None else redundancy.restore_model(density),
    )


def compute_probabilities(evidences: Iterable[Evidence]) -> np.ndarray:
    """Return the posterior probabilities of models that are equally probable a priori."""
    values = [evidence.double_word_value.to_numpy() for evidence in evidences]
    log_evidences = np.nan_to_num(values, nan=-np.inf)
    ratios = np.exp(log_evidences - log_evidences.max())
    return ratios / ratios.sum()


def _derive_prior(
    results: dict[Candidate, CandidateResult],
    covariance: str,
    dataset: Dataset,
    redundancy: Redundancy | None,
) -> Prior:
    """Return one prior for all sizes, since evidences under different priors are not comparable."""
    best = find_best_candidate({c: result for c, result in results.items() if c[1] == covariance})
    return derive_prior_from_fit(results[best].padded_fit, dataset, redundancy)


def _extend_estimates(estimators: dict[Candidate, EvidenceEstimator]) -> None:
    """Run the chains until every estimate that could affect the choice has converged."""
    while True:
        best = max(e.compute_bound(-NUM_STANDARD_ERRORS) for e in estimators.values())
        pending = {
            candidate: estimator
            for candidate, estimator in estimators.items()
            if not estimator.evidence.converged
            and not estimator.compute_bound(NUM_STANDARD_ERRORS) < best - NEGLIGIBLE_NATS
        }
        extendable = [estimator for estimator in pending.values() if estimator.can_extend()]
        if not extendable:
            break
        extendable[0].extend()
    if pending:
        warn_convergence(
            f"The evidence estimates of {list(pending)} did not converge, and could change the "
            f"choice. {EVIDENCE_HINT}"
        )


def _average_draws(estimators: dict[Candidate, EvidenceEstimator]) -> GaussianMixture:
    """Merge each candidate's posterior draws, in proportion to its probability."""
    probabilities = compute_probabilities(estimator.evidence for estimator in estimators.values())
    models, weights = [], []
    for ((size, _), estimator), probability in zip(estimators.items(), probabilities, strict=True):
        if probability > MIN_PROBABILITY:
            draws = flatten_draws(jax.device_get(estimator.draws))
            num_draws = int(NUM_PREDICTIVE_DRAWS * probability) + 1
            indices = np.linspace(0, len(draws.log_weights) - 1, num_draws).astype(int)
            models.append(tree_index(draws, np.s_[indices, :size]))
            weights.append(probability)
    return merge_mixtures(models, np.log(weights / np.sum(weights)).astype(get_float_dtype()))
