"""`ensemble.bag` and `ensemble.stack` as estimators."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.model_selection import BaseCrossValidator, check_cv
from sklearn.utils import Tags

from jaxstat import ensemble, resample
from jaxstat._core.types import DataLike
from jaxstat.learners import Linear, Logistic, TreeClassifier, TreeRegressor
from jaxstat.learners._user_learner import LearnerLike, validate_learner
from jaxstat.sklearn._base import Classifier, Estimator, RandomState, Regressor, Weights

Learners = Sequence[LearnerLike] | Mapping[str, LearnerLike]


class _Ensemble(Estimator):
    def _list_learners(self) -> list[LearnerLike]:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        flags = (getattr(learner, "_allows_nan", False) for learner in self._list_learners())
        tags.input_tags.allow_nan = all(flags)
        return tags

    def _check_learners(self) -> None:
        is_classifier = isinstance(self, ClassifierMixin)
        for learner in self._list_learners():
            if validate_learner(learner).classifies != is_classifier:
                expected = "classifiers" if is_classifier else "regressors"
                raise ValueError(f"The learners of a {type(self).__name__} must be {expected}.")


class _Bagging(_Ensemble):
    _default_learner: Callable[[], LearnerLike]

    def __init__(
        self,
        learner: LearnerLike | None = None,
        n_estimators: int = 100,
        *,
        scheme: resample.Scheme | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.learner, self.n_estimators = learner, n_estimators
        self.scheme, self.random_state = scheme, random_state

    def _list_learners(self) -> list[LearnerLike]:
        return [self._default_learner() if self.learner is None else self.learner]

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: Weights) -> ensemble.Bag:
        self._check_learners()
        return ensemble.bag(
            self._make_key(),
            self._list_learners()[0],
            X,
            y,
            num_resamples=self.n_estimators,
            scheme=self.scheme,
            sample_weight=weights,
        )


class BaggingRegressor(Regressor, _Bagging):
    """`ensemble.bag` of a regressor.

    Args:
        learner: from `jaxstat.learners`; by default a tree of unlimited depth.
        n_estimators: the number of resamples.
        scheme: from `jaxstat.resample`; by default `Bootstrap()`.
        random_state: a seed, a NumPy `RandomState` or a JAX key.
    """

    _default_learner = TreeRegressor


class BaggingClassifier(Classifier, _Bagging):
    """`ensemble.bag` of a classifier, with the options of `BaggingRegressor`."""

    _default_learner = TreeClassifier


class _Stacking(_Ensemble):
    _min_num_rows = 2

    def __init__(
        self,
        learners: Learners | Sequence[tuple[str, LearnerLike]] | None = None,
        *,
        cv: int | resample.Folds | BaseCrossValidator | Iterable[tuple] | None = None,
        constraint: Literal["simplex", "nonnegative", "none"] = "simplex",
        random_state: RandomState = None,
    ) -> None:
        self.learners, self.cv = learners, cv
        self.constraint, self.random_state = constraint, random_state

    def fit(
        self,
        X: DataLike,
        y: DataLike,
        sample_weight: DataLike | None = None,
        groups: DataLike | None = None,
    ) -> Self:
        """Fit the stack, and return the estimator. `groups` is passed to the splitter `cv`."""
        fit = functools.partial(self._fit, groups=groups)
        return self._validate_and_fit(X, y, sample_weight, fit)

    def _fit(
        self, X: np.ndarray, y: np.ndarray, weights: Weights, groups: DataLike | None = None
    ) -> ensemble.Stack:
        self._check_learners()
        stack = ensemble.stack(
            self._make_key(),
            self._resolve_learners(),
            X,
            y,
            folds=self._make_folds(X, y, groups),
            constraint=self.constraint,
            sample_weight=weights,
        )
        self.weights_ = np.array(stack.weights)
        return stack

    def _resolve_learners(self) -> Learners:
        """Return the default learners, a dict for `(name, learner)` pairs, or `learners`."""
        if self.learners is None:
            if isinstance(self, ClassifierMixin):
                return [Logistic(), TreeClassifier(max_depth=4)]
            return [Linear(), TreeRegressor(max_depth=4)]
        has_names = isinstance(self.learners, list | tuple) and all(
            type(item) is tuple and len(item) == 2 for item in self.learners
        )
        return dict(cast(list, self.learners)) if has_names else cast(Learners, self.learners)

    def _list_learners(self) -> list[LearnerLike]:
        learners = self._resolve_learners()
        if isinstance(learners, Mapping):
            return list(learners.values())
        return list(learners) if np.iterable(learners) else []

    def _make_folds(
        self, X: np.ndarray, y: np.ndarray, groups: DataLike | None
    ) -> resample.Folds | int | None:
        if self.cv is None or np.isscalar(self.cv) or isinstance(self.cv, resample.Folds):
            if groups is not None:
                raise ValueError(f"cv={self.cv!r} does not use groups: pass cv=GroupKFold().")
            return cast(resample.Folds | int | None, self.cv)
        splits, fold_indices = list(check_cv(self.cv).split(X, y, groups)), np.full(len(X), -1)
        for fold, (_, test) in enumerate(splits):
            fold_indices[test] = fold
        is_partition = sum(len(test) for _, test in splits) == len(X) and fold_indices.min() >= 0
        if not is_partition or any(len(train) + len(test) != len(X) for train, test in splits):
            raise ValueError(
                "cv must test each row once and train on all the others. For other designs, pass "
                "folds from jaxstat.resample, such as TimeFold."
            )
        return resample.GroupFold(fold_indices)


class StackingRegressor(Regressor, _Stacking):
    """`ensemble.stack` of regressors, with their weights in `weights_`.

    Args:
        learners: a list, a dict or `(name, learner)` pairs; by default `Linear` and a small tree.
        cv: a number of folds, folds from `jaxstat.resample`, or a scikit-learn splitter or list of
            splits that tests each row once.
        constraint: the constraint on the weights.
        random_state: a seed, a NumPy `RandomState` or a JAX key.
    """


class StackingClassifier(Classifier, _Stacking):
    """`StackingRegressor` for classifiers; by default of `Logistic` and a small tree."""
