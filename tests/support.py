"""Data, and plain float64 versions of the mixture's formulas, that share no code with jaxstat."""

import collections
import contextlib
import json
import warnings
from pathlib import Path

import jax
import numpy as np
from scipy import special, stats

import jaxstat as js

COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]
BLOB_LABELS = np.repeat([0, 1], [300, 200])


def load_reference(name):
    return json.loads((Path(__file__).parent / "data" / f"{name}.json").read_text())


def make_blobs():
    return np.random.default_rng(0).normal(size=(500, 2)) + 5 * BLOB_LABELS[:, None]


@contextlib.contextmanager
def ignore_convergence_warnings():
    """For runs that are deliberately too short to converge."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", js.ConvergenceWarning)
        yield


@contextlib.contextmanager
def disable_strict_checks():
    """NumPyro's own code reuses keys and promotes ranks."""
    with jax.debug_key_reuse(False), jax.numpy_rank_promotion("allow"):
        yield


def get_parameters(model):
    return [np.asarray(value, float) for value in (model.weights, model.means, model.covariances)]


def restrict_covariances(covariances, weights, covariance):
    """The maximum-likelihood covariances of a type, from the full ones."""
    eye = np.eye(covariances.shape[-1])
    if covariance == "tied":
        return np.broadcast_to(np.average(covariances, 0, weights), covariances.shape)
    if covariance == "spherical":
        return np.einsum("kii,de->kde", covariances, eye) / len(eye)
    return covariances * eye if covariance == "diag" else covariances


def make_random_mixture(rng, num_components, dim, covariance="full", separation=2):
    weights = rng.dirichlet(np.full(num_components, 10))
    factors = rng.normal(size=(num_components, dim, 2 * dim + 2))
    covariances = restrict_covariances(factors @ factors.mT / (2 * dim + 2), weights, covariance)
    return weights, separation * rng.normal(size=(num_components, dim)), covariances


def draw_rows(rng, weights, means, covariances, num_rows):
    labels = rng.choice(len(weights), num_rows, p=weights)
    noise = rng.normal(size=(num_rows, means.shape[1], 1))
    return means[labels] + (np.linalg.cholesky(covariances)[labels] @ noise)[..., 0]


def compute_log_joint(x, weights, means, covariances):
    components = zip(means, covariances, strict=True)
    # SciPy's own test for singularity depends on the columns' units.
    components = [
        (mean, stats.Covariance.from_cholesky(np.linalg.cholesky(c))) for mean, c in components
    ]
    densities = [
        stats.multivariate_normal(*component).logpdf(x).reshape(-1) for component in components
    ]
    return np.log(weights) + np.stack(densities, 1)


def compute_moments(x, responsibilities):
    """Return the counts, means and scatter matrices under `(N, K)` responsibilities."""
    counts = responsibilities.sum(0)
    means = responsibilities.T @ x / counts[:, None]
    offsets = x[:, None] - means
    return counts, means, np.einsum("nk,nkd,nke->kde", responsibilities, offsets, offsets)


def run_em_step(x, weights, means, covariances, covariance="full"):
    counts, means, scatter = compute_moments(
        x, special.softmax(compute_log_joint(x, weights, means, covariances), 1)
    )
    return (
        counts / len(x),
        means,
        restrict_covariances(scatter / counts[:, None, None], counts, covariance),
    )


def compute_log_prior(prior, weights, means, covariances, covariance):
    """The density of `(concentration, mean, mean_precision, dof, scale)`, from SciPy's."""
    concentration, mean, mean_precision, dof, scale = prior
    value = stats.dirichlet(np.broadcast_to(concentration, len(weights))).logpdf(
        weights / weights.sum()
    )
    for k, matrix in enumerate(covariances):
        value += stats.multivariate_normal(mean, matrix / mean_precision).logpdf(means[k])
        if covariance == "diag":
            value += stats.invgamma(dof / 2, scale=np.diag(scale) / 2).logpdf(np.diag(matrix)).sum()
        elif covariance == "spherical":
            value += stats.invgamma(dof / 2, scale=np.diag(scale).mean() / 2).logpdf(matrix[0, 0])
        elif covariance == "full" or k == 0:
            value += stats.invwishart(dof, scale).logpdf(matrix)
    return value


def compute_mean_and_error(values):
    """Return the mean of `(chain, draw, ...)` values, and its standard error across chains."""
    means = np.asarray(values, float).mean(1)
    return means.mean(0), means.std(0, ddof=1) / np.sqrt(len(means))


def map_over_keys(function, num_items):
    """A function's values at the keys that items 0, 1, ... of a job with key 0 get."""

    def evaluate(item):
        return function(jax.random.fold_in(jax.random.key(0), item))

    return np.asarray(jax.jit(jax.vmap(evaluate))(np.arange(num_items)))


def assert_frequencies(sample, probabilities):
    """A chi-square test of a sample's rows, against a dict of every row's probability."""
    counts = collections.Counter(map(tuple, sample.tolist()))
    probabilities = {
        outcome: probability for outcome, probability in probabilities.items() if probability > 0
    }
    assert set(counts) <= set(probabilities)
    expected = len(sample) * np.array(list(probabilities.values()))
    assert stats.chisquare([counts[outcome] for outcome in probabilities], expected).pvalue > 1e-3


def fit_learner(learner, x, y, weights=None):
    return learner.fit(jax.random.key(0), learner.prepare(x, weights), y)
