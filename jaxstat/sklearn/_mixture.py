"""`mixture.fit` as an estimator."""

from typing import Literal, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import Tags

from jaxstat import mixture
from jaxstat._core.types import DataLike
from jaxstat._core.validation.arrays import validate_sample_weight
from jaxstat.sklearn._base import Estimator, RandomState, Weights


class GaussianMixture(DensityMixin, Estimator):
    """`mixture.fit`, with scikit-learn's `weights_`, `means_`, `covariances_` and `converged_`.

    Args:
        n_components: the number of components.
        covariance_type: the covariance structure.
        n_init: the number of starts; by default 16 to 64.
        prior: a prior, to compute the posterior mode instead of the maximum-likelihood estimate.
        random_state: a seed, a NumPy `RandomState` or a JAX key.
    """

    _min_num_rows = 2

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: Literal["full", "tied", "diag", "spherical"] = "full",
        n_init: int | None = None,
        prior: mixture.Prior | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.n_init, self.prior, self.random_state = n_init, prior, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: DataLike, y: DataLike | None = None, sample_weight: DataLike | None = None
    ) -> Self:
        """Fit the mixture, and return the estimator. NaN is a missing value, and `y` is ignored."""
        return self._validate_and_fit(X, y, sample_weight, self._fit)

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: Weights) -> mixture.GaussianMixture:
        fit = mixture.fit(
            self._make_key(),
            X,
            self.n_components,
            covariance=self.covariance_type,
            num_starts=self.n_init,
            prior=self.prior,
            sample_weight=weights,
        )
        self.weights_, self.means_ = np.array(fit.model.weights), np.array(fit.model.means)
        covariances = np.array(fit.model.covariances)
        self.covariances_ = {
            "full": covariances,
            "tied": covariances[0],
            "diag": covariances.diagonal(0, 1, 2).copy(),
            "spherical": covariances[:, 0, 0],
        }[self.covariance_type]
        self.converged_, self.n_iter_ = bool(fit.converged), int(fit.num_steps)
        return fit.model

    def fit_predict(
        self, X: DataLike, y: DataLike | None = None, sample_weight: DataLike | None = None
    ) -> np.ndarray:
        """Fit the mixture, and return each row's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: DataLike) -> np.ndarray:
        """Return each row's most probable component."""
        return self._call_model(mixture.GaussianMixture.predict, X)

    def predict_proba(self, X: DataLike) -> np.ndarray:
        """Return the `(N, K)` responsibilities."""
        return self._call_model(mixture.GaussianMixture.responsibilities, X)

    def score_samples(self, X: DataLike) -> np.ndarray:
        """Return each row's log density."""
        return self._call_model(mixture.GaussianMixture.log_prob, X)

    def score(
        self, X: DataLike, y: DataLike | None = None, sample_weight: DataLike | None = None
    ) -> float:
        """Return the weighted mean log density."""
        log_densities = self.score_samples(X).astype(float)
        weights = validate_sample_weight(sample_weight, len(log_densities))
        return float(np.average(log_densities, weights=weights))

    def bic(self, X: DataLike) -> float:
        """Return the Bayesian information criterion. Lower is better."""
        log_densities = self.score_samples(X)
        return self._compute_criterion(log_densities, np.log(len(log_densities)))

    def aic(self, X: DataLike) -> float:
        """Return Akaike's information criterion. Lower is better."""
        return self._compute_criterion(self.score_samples(X), 2)

    def _compute_criterion(self, log_densities: np.ndarray, penalty_per_parameter: float) -> float:
        model = self.model_
        num_parameters = model.structure.count_parameters(model.num_components, model.dim)
        penalty = penalty_per_parameter * num_parameters
        return float(penalty - 2 * log_densities.sum(dtype=float))
