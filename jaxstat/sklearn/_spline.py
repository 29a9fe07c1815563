"""`spline.fit` as an estimator."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxstat import spline
from jaxstat._core.types import ArrayLike, DataLike
from jaxstat._core.validation.arguments import warn_convergence
from jaxstat.sklearn._base import Regressor, Weights


class SplineRegressor(Regressor):
    """`spline.fit`: a sum of smooth curves, one for each non-constant column, in `columns_`.

    If the linear terms are not identified, as when one column is a sum of others, the posterior
    under the roughness prior is improper. The fit then warns and uses the identity prior.

    Args:
        n_basis: the basis size, for all columns or for each; by default it is chosen from the data.
        tau: the prior scale of the roughness; by default it is estimated.
        noise_variance: by default it is estimated.
    """

    _min_num_rows = 2

    def __init__(
        self,
        n_basis: int | Sequence[int] | None = None,
        *,
        tau: ArrayLike | None = None,
        noise_variance: ArrayLike | None = None,
    ) -> None:
        self.n_basis, self.tau, self.noise_variance = n_basis, tau, noise_variance

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: Weights) -> spline.Fit:
        used_rows = X if weights is None else X[np.asarray(weights) > 0]
        self.columns_, self.offset_ = np.flatnonzero(np.ptp(used_rows, 0)), 0.0
        if not len(self.columns_):
            raise ValueError("Every column of X is constant, so no curve can be fitted.")
        total_weight = len(X) if weights is None else weights.sum()
        if total_weight < 2:
            raise ValueError("sample_weight contains frequencies, so it must not be normalized.")
        fit = functools.partial(
            spline.fit,
            num_basis=self._select_columns(self.n_basis),
            tau=self._select_columns(self.tau),
            noise_variance=self.noise_variance,
        )
        correlations = np.atleast_2d(np.corrcoef(used_rows[:, self.columns_].T))
        has_full_rank = np.linalg.eigvalsh(correlations)[0] > 100 * np.finfo(X.dtype).eps
        if has_full_rank and total_weight > len(self.columns_) + 1:
            return fit(X[:, self.columns_], y, sample_weight=weights)
        warn_convergence("The linear terms are not identified, so the fit uses the identity prior.")
        if not np.ndim(np.asarray(self.noise_variance)):
            # Such data barely determines tau, so the order of the rows could change its estimate.
            X, y, weights = _merge_duplicate_rows(X, y, weights)
        self.offset_ = float(np.average(y, weights=weights))
        return fit(X[:, self.columns_], y - self.offset_, prior="identity", sample_weight=weights)

    def _select_columns[Option](self, option: Option) -> Option | list:
        """Return the entries of a per-column option for `columns_`, or a scalar unchanged."""
        values = np.asarray(option)
        return values[self.columns_].tolist() if values.ndim else option

    def predict(  # type: ignore[override]
        self, X: DataLike, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the curve's posterior mean, and with `return_std` its standard deviation too."""
        mean = self._call_model(lambda model, rows: model.predict(rows[:, self.columns_]), X)
        if not return_std:
            return mean + self.offset_
        std = self._call_model(lambda model, rows: model.std(rows[:, self.columns_]), X)
        return mean + self.offset_, std


def _merge_duplicate_rows(
    X: np.ndarray, y: np.ndarray, weights: Weights
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct rows of positive weight in sorted order, with their summed weights."""
    rows, inverse = np.unique(np.c_[X, y], axis=0, return_inverse=True)
    summed_weights = np.bincount(inverse.ravel(), weights).astype(float)
    rows, summed_weights = rows[summed_weights > 0], summed_weights[summed_weights > 0]
    return rows[:, :-1].astype(X.dtype), rows[:, -1].astype(y.dtype), summed_weights
