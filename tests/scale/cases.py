"""Data and float64 references shared by the tests of meshes, processes and memory-mapped files."""

import dataclasses

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy import interpolate, special, stats

import jaxstat as js
from tests import support

# More rows than a subsample, a Gibbs block or a spline's pilot sample has, and a prime number.
NUM_ROWS = 9001
SHORT_RUN = {"num_chains": 5, "num_warmup": 30, "num_draws": 20}
# Large enough that float32 alone would lose the rows' precision.
OFFSET = 1e7


def key():
    return jax.random.key(0)


def kernel(key, state, data):
    """One step of an AR(1) process whose coefficient is `data`."""
    return data * state + jax.random.normal(key, state.shape)


def make_clusters(num_rows=NUM_ROWS):
    """Return rows sorted by cluster, so that no partition is representative of all of them."""
    is_second_cluster = np.arange(num_rows) > 0.4 * num_rows
    noise = np.random.default_rng(0).normal(size=(num_rows, 2))
    return noise + 5 * is_second_cluster[:, None] + OFFSET


def make_start(offset=OFFSET):
    means = np.array([[1.0, 0.0], [4.0, 4.0]]) + offset
    return js.mixture.GaussianMixture([0.5, 0.5], means, [np.eye(2)] * 2)


def make_prior():
    return js.mixture.Prior(1.0, np.full(2, OFFSET), 0.01, 4.0, np.eye(2))


def make_incomplete_clusters():
    """Return clusters with missing values, labels, weights, and inf in the rows of weight 0."""
    rng, x = np.random.default_rng(1), make_clusters()
    weights = rng.integers(4, size=len(x)).astype(float)
    x[rng.random(x.shape) < 0.05], x[7], x[weights == 0, 0] = np.nan, np.nan, np.inf
    labels = np.full(len(x), -1)
    labels[-20:] = 1
    return x, {"sample_weight": weights, "labels": labels}


def make_curve():
    rng = np.random.default_rng(2)
    x = np.sort(rng.uniform(0, 6, NUM_ROWS))
    return x + OFFSET, np.sin(x) + 0.1 * rng.normal(size=NUM_ROWS)


def make_additive_data():
    """Return two columns and two responses, with a weight and a noise variance per row."""
    rng = np.random.default_rng(3)
    x, noise = rng.uniform(0, 6, (NUM_ROWS, 2)), rng.uniform(0.01, 0.1, (NUM_ROWS, 2))
    y = np.sin(x) + x[:, ::-1] + np.sqrt(noise) * rng.normal(size=x.shape)
    weights = rng.integers(3, size=NUM_ROWS).astype(float)
    x[weights == 0], y[weights == 0] = np.nan, 1e30
    return x, y, {"sample_weight": weights, "noise_variance": noise}


def save_and_memory_map(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


@dataclasses.dataclass
class ReferenceFit:
    parameters: tuple[np.ndarray, np.ndarray, np.ndarray]
    """The weights, means and covariances after the last step."""
    log_likelihoods: np.ndarray
    """At the start and after each step."""
    total_weight: float


def run_reference_em(x, start, num_steps, sample_weight=None, labels=None):
    """Take `num_steps` EM steps on two columns, either or both of which may be missing."""
    weights, means, covariances = support.get_parameters(start)
    frequencies = np.ones(len(x)) if sample_weight is None else sample_weight
    labels = np.full(len(x), -1) if labels is None else labels
    is_used = (frequencies > 0) & ~np.isnan(x).all(1)
    x, frequencies, labels = np.float64(x[is_used]), frequencies[is_used], labels[is_used]
    is_excluded = (labels >= 0) & (labels != np.arange(len(weights))[:, None])
    log_likelihoods = []
    for _ in range(num_steps + 1):
        parameters = weights, means, covariances
        log_densities, residuals, conditional_variances = map(
            np.stack,
            zip(*map(_condition_on_observed, x - means[:, None], covariances), strict=True),
        )
        log_joint = np.where(is_excluded, -np.inf, np.log(weights)[:, None] + log_densities)
        log_likelihoods.append(frequencies @ special.logsumexp(log_joint, 0))
        responsibilities = frequencies * special.softmax(log_joint, 0)
        counts = responsibilities.sum(1)
        responsibilities /= counts[:, None]
        shifts = np.einsum("kn,knd->kd", responsibilities, residuals)
        residuals -= shifts[:, None]
        covariances = np.einsum("kn,knd,kne->kde", responsibilities, residuals, residuals)
        covariances += np.einsum(
            "kn,knd,de->kde", responsibilities, conditional_variances, np.eye(2)
        )
        weights, means = counts / counts.sum(), means + shifts
    return ReferenceFit(parameters, np.array(log_likelihoods), frequencies.sum())


def _condition_on_observed(residuals, covariance):
    """Return each row's log density, its imputed residual, and its conditional variances."""
    is_missing, variances = np.isnan(residuals), np.diag(covariance)
    slopes = covariance[0, 1] / variances[::-1]
    imputed = np.where(is_missing, slopes * residuals[:, ::-1], residuals)
    marginal = np.nansum(stats.norm.logpdf(residuals, 0, np.sqrt(variances)), 1)
    joint = stats.multivariate_normal(cov=covariance).logpdf(imputed)
    conditional_variances = is_missing * (variances - slopes * covariance[0, 1])
    return np.where(is_missing.any(1), marginal, joint), imputed, conditional_variances


def assert_parameters_close(model, expected_parameters, atol=2e-5):
    for actual, expected in zip(support.get_parameters(model), expected_parameters, strict=True):
        assert_allclose(actual, expected, 0, atol)


def assert_fit_matches(fit, reference):
    """Compare a fit of two components in two columns, which has 11 parameters."""
    log_likelihood = reference.log_likelihoods[-1]
    assert fit.converged
    assert_parameters_close(fit.model, reference.parameters)
    assert_allclose(fit.log_likelihood, log_likelihood, 1e-6)
    assert_allclose(fit.bic, 11 * np.log(reference.total_weight) - 2 * log_likelihood, 1e-6)


def assert_em_matches_reference(fit, x, start, **options):
    assert_fit_matches(fit, run_reference_em(x, start, int(fit.num_steps), **options))


class ReferenceSpline:
    """An additive spline of one response with the roughness prior, by dense linear algebra."""

    def __init__(self, bases, x, y, frequencies, noise_variance, taus):
        self.bases, self.origin, self.extent = bases, x.min(0), np.ptp(x, axis=0)
        self.taus = taus
        design = self.compute_design(x)
        num_flat, row_precisions = 1 + len(bases), frequencies / noise_variance
        prior_precision = np.diag(np.arange(design.shape[1]) >= num_flat)
        precision = design.T @ (row_precisions[:, None] * design) + prior_precision
        self.covariance = np.linalg.inv(precision)
        self.mean = np.linalg.solve(precision, design.T @ (row_precisions * y))
        self.residuals = y - design @ self.mean
        self.edf = len(precision) - np.trace(self.covariance @ prior_precision)
        self.log_evidence = (
            frequencies @ stats.norm.logpdf(self.residuals, 0, np.sqrt(noise_variance))
            - self.mean @ prior_precision @ self.mean / 2
            + (num_flat * np.log(2 * np.pi) - np.linalg.slogdet(precision).logabsdet) / 2
        )

    def compute_design(self, x):
        """Return the intercept, the linear terms, and columns with standard normal coefficients."""
        blocks = [np.ones((len(x), 1)), (x - self.origin) / self.extent]
        for basis, column, tau in zip(self.bases, x.T, self.taus, strict=True):
            knots = np.asarray(basis.knots, float)
            matrix = interpolate.BSpline.design_matrix(column, knots, 3, extrapolate=True).toarray()
            differences = np.diff(np.eye(matrix.shape[1]), 2, axis=0)
            blocks.append(np.sqrt(tau) * matrix @ np.linalg.pinv(differences))
        return np.hstack(blocks)


def assert_spline_matches_reference(fit, x, y, sample_weight=None, noise_variance=None, atol=2e-5):
    """Check the knots, the posterior, and that tau and the noise maximize the evidence."""
    frequencies = np.ones(len(x)) if sample_weight is None else sample_weight
    is_used = frequencies > 0
    x, y = (array.reshape(len(array), -1)[is_used] for array in (x, y))
    bases = fit.basis if x.shape[1] > 1 else [fit.basis]
    for basis, column in zip(bases, x.T, strict=True):
        knots = np.asarray(basis.knots)[3:-3]
        assert_allclose(knots, np.linspace(column.min(), column.max(), len(knots)), 0, 0.01)

    grid = x[::500]
    means, stds = (np.reshape(f(grid), (len(grid), -1)) for f in (fit.predict, fit.std))
    all_taus = np.asarray(fit.tau, float).reshape(x.shape[1], -1)
    for response, taus in enumerate(all_taus.T):
        is_noise_estimated = noise_variance is None
        noise = (
            float(fit.noise_variance) if is_noise_estimated else noise_variance[is_used, response]
        )
        problem = bases, x, y[:, response], frequencies[is_used], noise
        reference = ReferenceSpline(*problem, taus)
        design = reference.compute_design(grid)
        assert_allclose(means[:, response], design @ reference.mean, 0, atol)
        variances = np.einsum("ni,ij,nj->n", design, reference.covariance, design)
        assert_allclose(stds[:, response], np.sqrt(variances), 1e-3)
        assert_allclose(np.ravel(fit.log_evidence)[response], reference.log_evidence, 0, 0.02)
        for log_factors in 0.05 * np.vstack([np.eye(len(taus)), -np.eye(len(taus))]):
            neighbor = ReferenceSpline(*problem, taus * np.exp(log_factors))
            assert neighbor.log_evidence < reference.log_evidence + 1e-3
        if is_noise_estimated:
            assert_allclose(noise, (reference.residuals**2).sum() / (len(x) - reference.edf), 1e-5)
