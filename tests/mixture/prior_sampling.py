"""Draws from a mixture's prior, by NumPy and SciPy."""

import numpy as np
from scipy import stats

# The concentration, mean, mean_precision, dof and scale.
PRIOR = 2.0, np.array([1.0, -1.0]), 0.5, 5.0, np.array([[2.0, 0.8], [0.8, 1.0]])


def sample_prior(rng, prior, covariance, num_draws):
    """Return the weights, means and covariances of mixtures with two components and columns."""
    concentration, mean, mean_precision, dof, scale = prior
    if covariance in ("full", "tied"):
        matrices = stats.invwishart(dof, scale).rvs((num_draws, 2), random_state=rng)
        matrices = matrices if covariance == "full" else matrices[:, [0, 0]]
    else:
        scales = np.diag(scale) if covariance == "diag" else [np.diag(scale).mean()]
        variances = np.divide(scales, rng.chisquare(dof, (num_draws, 2, len(scales))))
        matrices = variances[..., None] * np.eye(2)
    offsets = np.linalg.cholesky(matrices / mean_precision) @ rng.normal(size=(num_draws, 2, 2, 1))
    return rng.dirichlet([concentration] * 2, num_draws), mean + offsets[..., 0], matrices
