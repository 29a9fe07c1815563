"""Conjugate updating against the textbook formulas in NumPy, and predictions against SciPy."""

from functools import partial

import numpy as np
from scipy import stats

import jaxstat as js
from bench.api import Call, Inputs, TimedCall, define_inputs, ignore_result


@define_inputs("N = {:,}, D = {}")
def _make_inputs(num_rows: int, dim: int) -> Inputs:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, dim))
    y = x @ rng.normal(size=dim) + rng.normal(size=num_rows)
    return {
        "x": x,
        "y": y,
        "binary_outcomes": y > 0,
        "categories": x.argmax(1),
        "num_rows": num_rows,
        "beta": js.conjugate.BetaBernoulli(1, 1),
        "dirichlet": js.conjugate.DirichletCategorical(np.ones(dim)),
        "normal": js.conjugate.NormalInverseWishart(np.zeros(dim), 1, dim + 9, np.eye(dim)),
        "regression": js.conjugate.LinearRegression(np.zeros(dim), 1, dof=2, scale=1),
    }


def _compute_posterior_scale(x: np.ndarray) -> np.ndarray:
    mean = x.mean(0)
    centered = x - mean
    return np.eye(len(mean)) + centered.T @ centered + np.outer(mean, mean) * len(x) / (len(x) + 1)


def _prepare_student_t(x: np.ndarray) -> TimedCall:
    return partial(stats.multivariate_t(shape=np.eye(x.shape[1]) * 2 / 10, df=10).logpdf, x)


def _compute_posterior_mean(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)


SIZES = [(101, 3), (1_000_003, 17)]
CALLS = [
    Call(
        "BetaBernoulli.update",
        _make_inputs,
        SIZES,
        lambda beta, binary_outcomes: beta.update(binary_outcomes).a,
        {"NumPy": lambda binary_outcomes: lambda: 1 + binary_outcomes.sum()},
    ),
    Call(
        "DirichletCategorical.update",
        _make_inputs,
        SIZES,
        lambda dirichlet, categories: dirichlet.update(categories).concentration,
        {"NumPy": lambda categories: lambda: 1 + np.bincount(categories)},
    ),
    Call(
        "NormalInverseWishart.update",
        _make_inputs,
        SIZES,
        lambda normal, x: normal.update(x).scale,
        {"NumPy": lambda x: partial(_compute_posterior_scale, x)},
        extract_output=lambda scale: np.log(np.diagonal(scale)),
    ),
    Call(
        "NormalInverseWishart.log_predictive",
        _make_inputs,
        SIZES,
        lambda normal, x: normal.log_predictive(x),
        {"SciPy": _prepare_student_t},
    ),
    Call(
        "NormalInverseWishart.sample",
        _make_inputs,
        SIZES,
        lambda key, normal, num_rows: normal.sample(key, num_rows // 50),
        extract_output=ignore_result,
    ),
    Call(
        "LinearRegression.update",
        _make_inputs,
        SIZES,
        lambda regression, x, y: regression.update(x, y).mean,
        {"NumPy": lambda x, y: partial(_compute_posterior_mean, x, y)},
    ),
    Call(
        "LinearRegression.log_evidence",
        _make_inputs,
        SIZES,
        lambda regression, x, y: regression.log_evidence(x, y) / len(y),
    ),
    Call(
        "LinearRegression.log_predictive",
        _make_inputs,
        SIZES,
        lambda regression, x, y: regression.log_predictive(x, y),
    ),
]
