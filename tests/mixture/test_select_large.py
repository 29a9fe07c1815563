"""`mixture.select` on data that is subsampled. All cases share one shape."""

import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose

from jaxstat.mixture import select
from tests import support
from tests.mixture.em_support import compute_log_likelihood
from tests.support import COVARIANCE_TYPES

pytestmark = pytest.mark.optimized

NUM_ROWS = 50_000


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_preliminary_search_keeps_the_best_candidate(covariance):
    rng = np.random.default_rng(0)
    expected = support.make_random_mixture(rng, 4, 2, covariance, 3)
    x = support.draw_rows(rng, *expected, NUM_ROWS)
    result = select(key(0), x)
    assert result.chosen == (4, covariance)
    assert result.best.converged
    for _ in range(20):
        expected = support.run_em_step(x, *expected, covariance)
    assert result.best.log_likelihood > compute_log_likelihood(x, *expected) - 0.025
    assert not result.table["converged"].all()
    assert "lower bound" in repr(result)


def test_converged_candidates_match_a_thorough_search():
    # Without excess components, the thorough search is fast.
    rng = np.random.default_rng(0)
    centers = 12 * np.indices((3, 3)).reshape(2, -1).T + rng.normal(size=(9, 2))
    x = centers[rng.integers(9, size=NUM_ROWS)] + rng.normal(size=(NUM_ROWS, 2))
    options = {"num_components": [2, 9], "covariance": ["full", "spherical"]}
    with support.ignore_convergence_warnings():
        actual, expected = (select(key(0), x, thorough=flag, **options) for flag in (False, True))
    assert actual.chosen == expected.chosen == (9, "spherical")
    assert expected.table["converged"].all()
    is_converged = actual.table["converged"]
    assert not is_converged.all()
    assert_allclose(
        actual.table["bic"][is_converged], expected.table["bic"][is_converged], atol=0.05
    )


@pytest.mark.parametrize(
    ("weights", "means", "stds"),
    [
        ([0.98, 0.007, 0.007, 0.006], [[0, 0], [1, 0], [-1, 1], [0, -1.5]], [1, *[0.055] * 3]),
        ([0.5, 0.497, *[0.001] * 3], [[0, 0], [6, 0], [0, 6], [6, 6], [3, -6]], [1] * 5),
    ],
    ids=["narrow on broad", "small and separated"],
)
def test_clusters_that_random_starts_miss_are_found(weights, means, stds):
    truth = np.array(weights), np.array(means), np.square(stds)[:, None, None] * np.eye(2)
    x = support.draw_rows(np.random.default_rng(0), *truth, NUM_ROWS)
    for seed in range(3):
        result = select(key(seed), x)
        assert result.chosen[0] == len(weights)
        assert result.chosen[1] in ("tied", "spherical")
        assert result.best.log_likelihood > compute_log_likelihood(x, *truth)
