"""Gibbs sampling with missing values, known labels and frequency weights."""

import numpy as np
import pandas as pd
import pytest
from jax.random import key
from numpy.testing import assert_allclose

from jaxstat.mixture import GaussianMixture, Prior, cross_check, gibbs
from tests import support

pytestmark = pytest.mark.optimized

SCALES, ORIGIN = np.array([1e-4, 10]), np.array([0, 1.7e9])
CLUSTERS = support.BLOB_LABELS[::5]
LABELS = np.where(np.arange(100) % 10 == 0, 1 - CLUSTERS, -1)
WEIGHTS = np.random.default_rng(0).integers(3, size=100)


@pytest.fixture(scope="module")
def frame():
    """Clusters in extreme units. One value is missing in 40% of the rows, and all at weight 0."""
    x = (support.make_blobs()[::5] - CLUSTERS[:, None]) * SCALES + ORIGIN
    is_missing = np.random.default_rng(0).integers(5, size=(100, 1)) == np.arange(2)
    x[is_missing | (WEIGHTS[:, None] == 0)] = np.nan
    return pd.DataFrame(x, columns=["width", "height"])


@pytest.fixture(scope="module")
def posterior(frame):
    prior = Prior([2, 20], ORIGIN + 2 * SCALES, 0.3, 5, np.diag([3, 6] * SCALES**2))
    means, covariance = ORIGIN + np.outer([4, 0], SCALES), np.diag(SCALES**2)
    start = GaussianMixture([0.5, 0.5], means, [covariance] * 2)
    options = {"sample_weight": WEIGHTS, "labels": LABELS, "start": start, "num_warmup": 20}
    return gibbs(key(0), frame, 2, covariance="diag", prior=prior, **options)


def test_posterior_follows_the_labels_and_names_its_columns(frame, posterior):
    summary = posterior.summary()
    assert (summary["mean", "means[0, height]"] - ORIGIN[1]) / SCALES[1] > 3.5
    assert summary["mean", "means[1, width]"] / SCALES[0] < 0.5
    assert "covariances[1, height, width]" in summary.rows
    exported = posterior.to_arviz()
    assert exported.posterior["means"].column.values.tolist() == ["width", "height"]
    assert_allclose(exported.observed_data["x"], frame.to_numpy().repeat(WEIGHTS, 0), rtol=1e-12)


def test_subsample_agrees_with_nuts(frame, posterior):
    report = cross_check(key(1), frame, posterior, max_rows=40)
    assert report.agrees, report
    assert f"subsample of 40 of the {np.sum(WEIGHTS > 0)} rows" in str(report)
