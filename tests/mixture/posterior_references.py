"""Float64 references for a mixture's posterior and evidence, which share no code with jaxstat."""

import functools
import itertools

import numpy as np
from scipy import special, stats

from tests import support

# The mean, mean_precision, dof and scale for `make_three_clusters`.
THREE_CLUSTER_HYPERPARAMETERS = 0, 0.01, 3, 4


def get_exact_hyperparameters(case):
    """Return the arguments of `Prior` for a case of `exact.json`."""
    return [case["prior"][name] for name in ("alpha", "m0", "kappa0", "nu0", "Psi0")]


def get_jags_hyperparameters():
    """Return the arguments of `Prior` for `jags.json`."""
    prior = support.load_reference("jags")["prior"]
    return prior["alpha"], prior["m0"], prior["kappa0"], 2 * prior["a0"], 2 * prior["b0"]


def compute_log_joints(x, weights, means, covariances):
    """Return `(..., N, K)` log joint densities, for parameters with any batch axes."""
    x = np.reshape(x, (len(x), -1))
    whitened = np.linalg.inv(np.linalg.cholesky(covariances)) @ (x.T - means[..., None])
    log_normalizers = np.log(weights) - np.linalg.slogdet(2 * np.pi * covariances)[1] / 2
    return (log_normalizers[..., None] - (whitened**2).sum(-2) / 2).mT


def assert_matches_enumeration(case, num_components, parameters, num_occupied):
    """Compare `(chain, draw, ...)` draws with a case of `exact.json`."""
    expected, tolerance = case["by_K"][str(num_components)], case["tolerance"]
    densities = np.exp(compute_log_joints(case["points"], *parameters)).sum(-1)
    density, error = support.compute_mean_and_error(densities)
    max_error = np.maximum(tolerance["sampler_density_rel"] * density, 4 * error)
    assert (np.abs(density - expected["predictive_density"]) < max_error).all()

    responsibilities = special.softmax(compute_log_joints(case["x"], *parameters), -1)
    coclustering = (responsibilities @ responsibilities.mT).mean((0, 1))
    np.fill_diagonal(coclustering, 1)
    errors = np.abs(coclustering - expected["coclustering"])
    assert errors.max() < tolerance["sampler_coclustering_abs"]

    indicators = np.asarray(num_occupied)[..., None] == 1 + np.arange(num_components)
    frequencies, error = support.compute_mean_and_error(indicators)
    errors = np.abs(frequencies - expected["occupied_components_probability"])
    assert (errors <= 4 * error + 1e-9).all()


def enumerate_log_evidence(x, num_components, hyperparameters, covariance):
    """Return the log evidence as a sum over every allocation of the rows."""
    concentration, mean, precision, dof, scale = map(np.asarray, hyperparameters)
    (num_rows, dim), alphas = x.shape, np.broadcast_to(concentration, num_components)
    allocations = list(itertools.product(range(num_components), repeat=num_rows))
    indicators = np.eye(num_components)[allocations]
    counts, offsets = indicators.sum(1), x - mean
    sums = np.einsum("ank,nd->akd", indicators, offsets)
    scatter = np.einsum("ank,nd,ne->akde", indicators, offsets, offsets)
    scatter -= sums[..., None] * sums[..., None, :] / (precision + counts)[..., None, None]
    logs = (special.gammaln(alphas + counts) - special.gammaln(alphas)).sum(1)
    logs += special.gammaln(alphas.sum()) - special.gammaln(alphas.sum() + num_rows)
    logs += dim / 2 * (np.log(precision / (precision + counts)).sum(1) - num_rows * np.log(np.pi))
    if covariance == "tied":
        scatter, counts = scatter.sum(1, keepdims=True), counts.sum(1, keepdims=True)

    def compute_log_normalizer(dof, matrix):
        return special.multigammaln(dof / 2, dim) - dof / 2 * np.linalg.slogdet(matrix)[1]

    terms = compute_log_normalizer(dof + counts, scale + scatter)
    return special.logsumexp(logs + (terms - compute_log_normalizer(dof, scale)).sum(1))


def make_three_clusters(num_rows=302):
    """Return rounded clusters at -12, 0 and 12. Their posterior for two components is bimodal."""
    noise = np.random.default_rng(0).normal(size=num_rows)
    clusters = np.split(noise, [num_rows // 3, num_rows // 3 * 2])
    pairs = zip(clusters, [-12, 0, 12], strict=True)
    x = np.concatenate([stats.zscore(cluster) + center for cluster, center in pairs])
    return np.round(5 * x) / 5


@functools.cache
def _sample_mode(split_index):
    """Return log weights and log importance ratios, without the Dirichlet term, for one mode."""
    x, (mean, precision, dof, scale) = make_three_clusters(), THREE_CLUSTER_HYPERPARAMETERS
    groups = np.split(x, [split_index])
    stds, sizes = np.array([group.std() for group in groups]), np.array(list(map(len, groups)))
    center = [special.logit(split_index / len(x)), *map(np.mean, groups), *np.log(stds)]
    widths = np.r_[0.13, stds / np.sqrt(sizes), 0.08, 0.08] * 1.3
    points = np.random.default_rng(split_index).normal(center, widths, (20_000, 5))
    log_weights = special.log_expit(points[:, :1] * [1, -1])
    means, stds = points[:, 1:3], np.exp(points[:, 3:])
    log_joints = log_weights - np.log(stds) - ((x[:, None, None] - means) / stds) ** 2 / 2
    log_priors = stats.norm.logpdf(means, mean, stds / precision**0.5)
    log_priors += stats.invgamma.logpdf(stds**2, dof / 2, scale=scale / 2) + 2 * np.log(stds)
    log_posteriors = np.logaddexp(*log_joints.T).sum(1) + log_priors.sum(1)
    return log_weights, log_posteriors - stats.norm.logpdf(points, center, widths).sum(1)


def assert_modes_have_posterior_mass(parameters, concentration):
    """Compare P(the left two clusters share a component) with importance sampling in each mode."""
    log_masses = [
        special.logsumexp([log_ratios + log_weights @ concentration[::step] for step in (1, -1)])
        for log_weights, log_ratios in map(_sample_mode, (200, 100))
    ]
    expected = special.softmax(log_masses)[0]
    _, means, covariances = parameters
    narrow_means = np.take_along_axis(means[..., 0], covariances[..., 0].argmin(-2), -1)
    probability, error = support.compute_mean_and_error(narrow_means > 0)
    assert 0.5 < expected < 0.98
    assert abs(probability - expected) < 4 * np.hypot(error, 0.002) < 0.04
