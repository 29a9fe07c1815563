"""Penalized splines by dense float64 algebra on SciPy's basis, sharing no code with jaxstat."""

from typing import NamedTuple

import numpy as np
from scipy import interpolate, linalg, optimize


class GaussianPosterior(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    log_evidence: float


def make_design(x, num_basis, new_x=None):
    """Return the cubic basis on uniform knots over `x`, evaluated at `new_x` or else at `x`."""
    knots = x.min() + np.ptp(x) * np.arange(-3, num_basis + 1) / (num_basis - 3)
    return interpolate.BSpline(knots, np.eye(num_basis), 3)(x if new_x is None else new_x)


def make_penalty(num_basis):
    differences = np.diff(np.eye(num_basis), 2, axis=0)
    return differences.T @ differences


class PenalizedRegression:
    """Regression with frequency `weights`, and `penalties` on disjoint blocks of coefficients."""

    def __init__(self, design, y, penalties, weights=None):
        self.design, self.y, self.penalties = design, y, penalties
        self.weights = np.ones(len(y)) if weights is None else weights
        self.gram, self.cross = design.T * self.weights @ design, design.T @ (self.weights * y)
        self.ranks = np.array([np.linalg.matrix_rank(penalty, 1e-10) for penalty in penalties])
        self.penalty_log_determinant = sum(
            np.log(np.linalg.eigvalsh(penalty)[-rank:]).sum()
            for penalty, rank in zip(penalties, self.ranks, strict=True)
        )

    def compute_posterior(self, taus, noise_variance):
        precision = sum(penalty / tau for penalty, tau in zip(self.penalties, taus, strict=True))
        covariance = np.linalg.inv(self.gram / noise_variance + precision)
        mean = covariance @ self.cross / noise_variance
        num_flat = len(mean) - self.ranks.sum()
        twice_log_evidence = (
            self.penalty_log_determinant
            - self.ranks @ np.log(taus)
            + np.linalg.slogdet(covariance)[1]
            - self.weights @ (self.y - self.design @ mean) ** 2 / noise_variance
            - mean @ precision @ mean
            - self.weights.sum() * np.log(2 * np.pi * noise_variance)
            + num_flat * np.log(2 * np.pi)
        )
        return GaussianPosterior(mean, covariance, twice_log_evidence / 2)

    def maximize_evidence(self, taus, noise_variance):
        """Return the taus and noise variance at the local maximum that BFGS reaches from these."""

        def compute_loss(logs):
            return -self.compute_posterior(np.exp(logs[:-1]), np.exp(logs[-1])).log_evidence

        logs = optimize.minimize(compute_loss, np.log([*taus, noise_variance]), jac="3-point").x
        return np.exp(logs[:-1]), np.exp(logs[-1])

    def solve_score_equations(self, tau=None):
        """Return one term's tau and the noise variance to full precision, by MacKay's iteration."""
        (penalty,), (rank,) = self.penalties, self.ranks
        current_tau, noise_variance = 1.0 if tau is None else tau, 1.0
        for _ in range(300):
            mean, covariance, _ = self.compute_posterior([current_tau], noise_variance)
            prior_dof = np.trace(covariance @ penalty) / current_tau
            squares = self.weights @ (self.y - self.design @ mean) ** 2
            noise_variance = squares / (self.weights.sum() - len(mean) + prior_dof)
            if tau is None:
                current_tau = mean @ penalty @ mean / (rank - prior_dof)
        return current_tau, noise_variance


def make_spline_model(x, y, num_basis, weights=None):
    """Return the model of one column under the roughness prior."""
    return PenalizedRegression(make_design(x, num_basis), y, [make_penalty(num_basis)], weights)


def make_additive_model(x, y, num_basis):
    """Return an intercept and terms that sum to zero over the data, as mgcv identifies them."""
    designs = [make_design(column, num_basis) for column in x.T]
    contrasts = [linalg.null_space(design.mean(0)[None]) for design in designs]
    blocks = [design @ contrast for design, contrast in zip(designs, contrasts, strict=True)]
    roughness = [contrast.T @ make_penalty(num_basis) @ contrast for contrast in contrasts]
    penalties = [
        linalg.block_diag(0, *[block * (index == term) for index, block in enumerate(roughness)])
        for term in range(len(roughness))
    ]
    return PenalizedRegression(np.c_[np.ones(len(y)), *blocks], y, penalties)


def compute_flat_log_jacobian(num_basis):
    """Convert a flat density of 1 in orthonormal coefficients to 1 in the level and the rise."""
    endpoint_values = make_design(np.r_[0, 1], num_basis) @ linalg.null_space(
        make_penalty(num_basis)
    )
    return np.linalg.slogdet(endpoint_values)[1]


def compute_std(design, covariance):
    return np.sqrt(np.einsum("ni,ij,nj->n", design, covariance, design))
