"""The evidence and the draws for ten rows of two columns, against enumeration."""

import jax
import numpy as np
import pytest
from jax.random import key

from jaxstat.mixture import Prior, log_evidence
from tests import support
from tests.mixture import posterior_references as references
from tests.mixture.evidence_support import assert_evidence_close, run_estimator, sample_more_draws

CASE = support.load_reference("exact")["tiny_2d"]


@pytest.mark.parametrize("num_components", [1, 2, 3])
def test_evidence_and_draws_match_enumeration(num_components):
    prior = Prior(*references.get_exact_hyperparameters(CASE))
    estimator = run_estimator(CASE["x"], None, prior, num_components)
    expected = CASE["by_K"][str(num_components)]["log_marginal_likelihood"]
    assert_evidence_close(estimator.evidence, expected)
    parameters, num_occupied = sample_more_draws(estimator, num_components)
    references.assert_matches_enumeration(CASE, num_components, parameters, num_occupied)


def test_tied_covariance_with_weights_unequal_concentrations_and_offset_data_under_jit():
    x, counts = np.array(CASE["x"]) / [1, 10], np.r_[0, 2, 1, 0, 3, 0, 1, 0, 2, 1]
    mean, scale = np.array([3.5, 7]), np.array([[1, 0.4], [0.4, 2]])
    hyperparameters = [0.5, 4], mean, 0.1, 5, scale
    expected = references.enumerate_log_evidence(x.repeat(counts, 0), 2, hyperparameters, "tied")
    offset_x = np.where(counts[:, None], 1e9 + 1e-3 * x, np.nan)
    prior = Prior([0.5, 4], 1e9 + 1e-3 * mean, 0.1, 5, 1e-6 * scale)
    options = {"covariance": "tied", "prior": prior, "sample_weight": counts}
    actual = jax.jit(lambda key: log_evidence(key, offset_x, 2, **options))(key(0))
    assert_evidence_close(actual, expected + 20 * np.log(1e3))
