"""Runs of the evidence estimator, padded to three components so that they share programs."""

import jax
import numpy as np
from jax.random import key

from jaxstat._core.execution import make_executor
from jaxstat.mcmc._loop import advance_chains
from jaxstat.mixture._api.evidence import make_evidence_estimator, validate_evidence_config
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input
from tests import support


def assert_evidence_close(evidence, expected, expected_error=0):
    assert evidence.converged
    assert evidence.standard_error < 0.03
    assert abs(evidence.value - expected) < 3 * np.hypot(evidence.standard_error, expected_error)


def run_estimator(x, weights, prior, num_components):
    dataset = build_dataset(validate_input(x, weights, None))
    config = validate_evidence_config(make_executor(), num_draws=None)
    estimator = make_evidence_estimator(key(0), dataset, prior, "full", num_components, 3, config)
    while estimator.can_extend():
        estimator.extend()
    return estimator


def sample_more_draws(estimator, num_components):
    """Continue the chains. Return the active components' parameters, and the occupied counts."""
    state, stages = estimator.state, []
    for _ in range(5):
        state, draws = advance_chains(state, make_executor(), num_warmup=0, num_draws=64, thin=3)
        stages.append(draws)
    draws = jax.tree.map(lambda *leaves: np.concatenate(leaves, 1), *stages)
    parameters = [values[:, :, :num_components] for values in support.get_parameters(draws.model)]
    return parameters, draws.num_occupied
