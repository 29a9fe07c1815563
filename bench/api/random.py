"""Random variates against JAX's, NumPy's and SciPy's, and the voting formulas against SciPy."""

from functools import partial

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import stats

import jaxstat as js
from bench.api import Baselines, Call, Inputs, TimedCall, define_inputs

RNG = np.random.default_rng(0)


@define_inputs("{:,} by {}")
def _make_inputs(batch_size: int, dim: int) -> Inputs:
    a = np.random.default_rng(1).uniform(0.5, 5, (batch_size, dim)).astype(np.float32)
    return {"a": a, "p": a.ravel() / 5.0, "batch_size": batch_size, "dim": dim}


def _make_jax_baseline(name: str) -> Baselines:
    return {"jax.random": lambda key, a: partial(jax.jit(getattr(jax.random, name)), key, a)}


def _prepare_approximate_gamma(key: jax.Array, a: np.ndarray) -> TimedCall:
    return partial(jax.jit(partial(jax.random.gamma, method="approximate")), key, a)


def _sample_dirichlet(a: np.ndarray) -> np.ndarray:
    gammas = RNG.standard_gamma(a, dtype=np.float32)
    return gammas / gammas.sum(1, keepdims=True)


def _sample_categorical(logits: np.ndarray) -> np.ndarray:
    cumulative = np.exp(logits).cumsum(1)
    return (cumulative < RNG.random((len(logits), 1), np.float32) * cumulative[:, -1:]).sum(1)


def _compute_log_std(draws: ArrayLike) -> float:
    return np.log(np.std(np.asarray(draws, float)))


SIZES = [(3001, 3), (50_021, 11)]
SAMPLE_COMPARISON = {"tolerance": 0.05, "extract_output": _compute_log_std}
CALLS = [
    Call(
        "gamma",
        _make_inputs,
        SIZES,
        lambda key, a: js.random.gamma(key, a),
        _make_jax_baseline("gamma")
        | {"jax.random, approximate": _prepare_approximate_gamma}
        | {"NumPy": lambda a: partial(RNG.standard_gamma, a, dtype=np.float32)},
        **SAMPLE_COMPARISON,
    ),
    Call(
        "log_gamma",
        _make_inputs,
        SIZES,
        lambda key, a: js.random.log_gamma(key, a),
        {"NumPy": lambda a: lambda: np.log(RNG.standard_gamma(a, dtype=np.float32))},
        **SAMPLE_COMPARISON,
    ),
    Call(
        "dirichlet",
        _make_inputs,
        SIZES,
        lambda key, a: js.random.dirichlet(key, a),
        {"NumPy": lambda a: partial(_sample_dirichlet, a)},
        **SAMPLE_COMPARISON,
    ),
    Call(
        "categorical",
        _make_inputs,
        [*SIZES, (20_011, 256)],
        lambda key, a: js.random.categorical(key, a),
        _make_jax_baseline("categorical") | {"NumPy": lambda a: partial(_sample_categorical, a)},
        **SAMPLE_COMPARISON,
    ),
    Call(
        "inverse_wishart",
        _make_inputs,
        [(3001, 3), (20_011, 11)],
        lambda key, batch_size, dim: js.random.inverse_wishart(key, 30, np.eye(dim), batch_size),
        {
            "SciPy": lambda batch_size, dim: partial(
                stats.invwishart(30, np.eye(dim)).rvs, batch_size, 0
            )
        },
        **SAMPLE_COMPARISON,
    ),
    Call(
        "vote_accuracy",
        _make_inputs,
        SIZES,
        lambda p: js.theory.vote_accuracy(p, 101),
        {"SciPy": lambda p: partial(stats.binom.sf, 50, 101, p)},
    ),
    Call(
        "vote_bounds",
        _make_inputs,
        SIZES,
        lambda p: js.theory.vote_bounds(p, 101, 3),
        {"SciPy": lambda p: partial(stats.binom.sf, [[50], [33]], 101, p)},
    ),
    Call("vote_threshold", _make_inputs, SIZES, lambda p: js.theory.vote_threshold(p / 3 + 0.6)),
    Call("variance_of_mean", _make_inputs, SIZES, lambda p: js.theory.variance_of_mean(2, p, 10)),
]
