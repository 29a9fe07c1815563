"""`mixture.fit` on problems that need subsampling, many starts or split, merge and birth moves."""

import numpy as np
import pytest
from jax.random import key
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score

from jaxstat.mixture import fit
from tests import support
from tests.mixture.em_support import compute_log_likelihood
from tests.support import get_parameters

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_clusters_reach_the_maximum(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(1.5 * rng.integers(2, size=20_000)).astype(np.float32)

    def compute_loss(point):
        densities = stats.norm.logpdf(x[:, None], point[1:3], np.exp(point[3:]))
        return -np.logaddexp(*(special.log_expit([point[0], -point[0]]) + densities).T).sum()

    result = fit(key(seed), x, 2)
    weights, means, variances = get_parameters(result.model)
    point = np.r_[special.logit(weights[0]), means.ravel(), np.log(variances.ravel()) / 2]
    minimum = min(optimize.minimize(compute_loss, x0).fun for x0 in (point, [0, 0, 1.5, 0, 0]))
    assert compute_loss(point) - minimum < 0.05
    assert abs(float(result.log_likelihood) + compute_loss(point)) < 0.02


def test_small_distant_cluster_is_found_in_large_data():
    x = np.random.default_rng(0).normal(size=20_000)
    x[:10] += 100
    weights = np.asarray(fit(key(0), x.astype(np.float32), 2).model.weights)
    assert_allclose(weights[1], 10 / 20_000, rtol=1e-3)


def test_many_separated_clusters_are_all_found():
    centers = 10 * np.indices((5, 4)).reshape(2, -1).T
    rng = np.random.default_rng(0)
    x = centers[rng.integers(20, size=6000)] + rng.normal(size=(6000, 2))
    means = np.asarray(fit(key(0), x, 20).model.means)
    assert np.linalg.norm(means[:, None] - centers, axis=2).min(0).max() < 0.3


@pytest.mark.parametrize(
    ("num_rows", "weights", "means", "stds"),
    [
        (2000, [0.5, *[0.1] * 5], [0, -1, -0.5, 0, 0.5, 1], [1, *[0.1] * 5]),
        (20_000, [0.998, 0.002], [0, 2.5], [1, 0.002]),
    ],
    ids=["Marron-Wand claw", "too small for the subsample"],
)
def test_narrow_components_reach_the_optimum_of_em_from_the_truth(num_rows, weights, means, stds):
    weights, means, stds = map(np.array, (weights, means, stds))
    for seed in range(2):
        rng = np.random.default_rng(seed)
        labels = rng.choice(len(weights), num_rows, p=weights)
        x = rng.normal(means[labels], stds[labels]).astype(np.float32)[:, None]
        expected = weights, means[:, None], stds[:, None, None] ** 2
        for _ in range(50):
            expected = support.run_em_step(x.astype(float), *expected)
        result = fit(key(seed), x, len(weights))
        assert result.log_likelihood > compute_log_likelihood(x, *expected) - 2


def test_digits_do_not_collapse():
    x, digits = load_digits(return_X_y=True)
    result = fit(key(0), x, 10, covariance="diag")
    assert not np.any(result.collapsed)
    variances = np.diagonal(get_parameters(result.model)[2], 0, 1, 2)[:, x.std(0) > 0]
    assert_allclose(variances.min(), 1 / 12, rtol=1e-4)
    assert adjusted_rand_score(digits, result.model.predict(x)) >= 0.5
