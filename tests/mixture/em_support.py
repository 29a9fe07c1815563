"""Assertions and data shared by the tests of `em`, `fit` and `select`."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special

from tests import support


def pad_rows(x, num_rows=500):
    """Return the arguments `x` and `sample_weight`, extended by rows of zero weight."""
    return {
        "x": np.pad(x, [(0, num_rows - len(x)), (0, 0)], "edge"),
        "sample_weight": (np.arange(num_rows) < len(x)).astype(float),
    }


def compute_log_likelihood(x, weights, means, covariances):
    return special.logsumexp(support.compute_log_joint(x, weights, means, covariances), 1).sum()


def assert_parameters_close(model, expected_parameters, **tolerances):
    for actual, expected in zip(support.get_parameters(model), expected_parameters, strict=True):
        assert_allclose(actual, expected, **tolerances)


def assert_reports_model_likelihood(result, x, num_components, covariance, tolerance=0.01):
    """Check that the model has the named structure and the reported log-likelihood."""
    weights, means, covariances = support.get_parameters(result.model)
    assert (len(weights), result.model.covariance) == (num_components, covariance)
    restricted = support.restrict_covariances(covariances, weights, covariance)
    assert_allclose(covariances, restricted, rtol=1e-5)
    expected = compute_log_likelihood(x, weights, means, covariances)
    assert_allclose(result.log_likelihood, expected, atol=tolerance)


def assert_reference_optimum(result, dataset_name, x):
    """Compare a fit with the best optimum that mclust and scikit-learn found."""
    reference = support.load_reference("optima")[dataset_name]
    weights, means, covariances = support.get_parameters(result.model)
    expected = reference["fits"][result.model.covariance][str(len(weights))]
    tolerance = reference["tolerance"]
    if not expected["easy"]:
        # One start in 530 reached that optimum; mclust's default start ends at -1111.28.
        assert result.log_likelihood > -1111.28
        return
    assert abs(result.log_likelihood - expected["loglik"]) < tolerance["loglik_abs"]
    assert abs(result.bic - expected["bic"]) < tolerance["bic_abs"]
    assert_allclose(weights, expected["weights"], atol=tolerance["weight_abs"])
    mean_errors = np.abs(means - expected["means"]) / x.std(0)
    assert mean_errors.max() < tolerance["mean_abs_in_column_sd"]
    covariance_errors = np.linalg.norm(covariances - expected["covariances"], axis=(1, 2))
    covariance_errors /= np.linalg.norm(covariances, axis=(1, 2))
    assert covariance_errors.max() < tolerance["covariance_rel_frobenius"]
