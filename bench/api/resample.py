"""Resampling schemes, folds and quantiles, against NumPy and scikit-learn."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxstat as js
from bench.api import Baselines, Call, Inputs, TimedCall, define_inputs

RNG = np.random.default_rng(0)
BLOCK_LENGTH, NUM_RESAMPLES = 13, 999


@define_inputs("N = {:,}")
def _make_inputs(num_rows: int) -> Inputs:
    rng = np.random.default_rng(1)
    x, first = rng.exponential(num_bars=num_rows).astype(np.float32), np.arange(num_rows)
    return {"x": x, "groups": rng.integers(num_rows // 10, num_bars=num_rows), "first": first}


def _make_scheme_call(
    name: str,
    make_scheme: Callable[[np.ndarray], js.resample.Scheme],
    numpy_replicate: Callable[[np.ndarray, np.ndarray], float] | None = None,
    weighted: bool = False,
) -> Call:
    @define_inputs("N = {:,}")
    def make_inputs(num_rows: int) -> Inputs:
        inputs = _make_inputs.make_inputs(num_rows)
        return inputs | {"scheme": make_scheme(inputs["groups"])}

    def run_bootstrap(key: jax.Array, scheme: js.resample.Scheme, x: np.ndarray) -> object:
        options = {"scheme": scheme, "num_resamples": NUM_RESAMPLES, "weighted": weighted}
        return js.resample.bootstrap(
            key, _compute_weighted_mean if weighted else jnp.mean, x, **options
        )

    def prepare_numpy(x: np.ndarray, groups: np.ndarray) -> TimedCall:
        return lambda: np.array([numpy_replicate(x, groups) for _ in range(NUM_RESAMPLES)])

    def compute_log_std(result: object) -> float:
        return np.log(np.std(getattr(result, "replicates", result)))

    baselines = {"NumPy": prepare_numpy} if numpy_replicate else {}
    return Call(
        f"bootstrap, {name}",
        make_inputs,
        BOOTSTRAP_SIZES,
        run_bootstrap,
        baselines,
        0.15,
        compute_log_std,
        use_jit=False,
    )


def _compute_weighted_mean(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.average(x, weights=weights)


def _sample_bayesian_mean(x: np.ndarray, groups: np.ndarray) -> float:
    weights = RNG.standard_exponential(len(x), np.float32)
    return weights @ x / weights.sum()


def _sample_block_mean(x: np.ndarray, groups: np.ndarray) -> float:
    windows = np.lib.stride_tricks.sliding_window_view(x, BLOCK_LENGTH)
    return windows[RNG.integers(len(windows), num_bars=-(-len(x) // BLOCK_LENGTH))].mean()


def _sample_grouped_mean(x: np.ndarray, groups: np.ndarray) -> float:
    num_groups = len(x) // 10
    weights = np.bincount(RNG.integers(num_groups, num_bars=num_groups), minlength=num_groups)[
        groups
    ]
    return weights @ x / weights.sum()


def _simulate_exponential(key: jax.Array, x: jax.Array) -> jax.Array:
    return x.mean() * jax.random.exponential(key, x.shape)


def _compute_uniqueness(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    num_bars = last.max() + 2
    concurrency = np.cumsum(np.bincount(first, minlength=num_bars) - np.bincount(last + 1))[:-1]
    cumulative = np.append(0, np.cumsum(1 / concurrency))
    return (cumulative[last + 1] - cumulative[first]) / (last + 1 - first)


def _count_test_rows(
    folds: js.resample.Folds, x: np.ndarray, groups: np.ndarray | None = None
) -> int:
    return sum(len(test_indices) for _, test_indices in folds.split(x, None, groups))


def _make_splitter_baseline(name: str, is_grouped: bool = False, **options: object) -> Baselines:
    def prepare(x: np.ndarray, groups: np.ndarray) -> TimedCall:
        from sklearn import model_selection

        folds = getattr(model_selection, name)(5, **options)
        return partial(_count_test_rows, folds, x, groups if is_grouped else None)

    return {"scikit-learn": prepare}


SIZES, BOOTSTRAP_SIZES = [(1003,), (2_000_003,)], [(203,), (50_021,)]
CALLS = [
    _make_scheme_call("Bayesian", lambda _: js.resample.Bayesian(), _sample_bayesian_mean, True),
    _make_scheme_call("Block", lambda _: js.resample.Block(BLOCK_LENGTH), _sample_block_mean),
    _make_scheme_call(
        "Grouped", lambda groups: js.resample.Grouped(groups), _sample_grouped_mean, True
    ),
    _make_scheme_call("Stratified", lambda groups: js.resample.Stratified(groups % 3)),
    _make_scheme_call(
        "Subsample",
        lambda _: js.resample.Subsample(),
        lambda x, _: RNG.choice(x, len(x) // 2, False, shuffle=False).mean(),
    ),
    Call(
        "parametric_bootstrap",
        _make_inputs,
        BOOTSTRAP_SIZES,
        lambda key, x: (
            js.resample.parametric_bootstrap(key, jnp.mean, x, _simulate_exponential).replicates
        ),
        {
            "NumPy": lambda x: (
                lambda: [
                    (x.mean() * RNG.standard_exponential(len(x), np.float32)).mean()
                    for _ in range(2000)
                ]
            )
        },
        0.1,
        lambda replicates: np.log(np.std(replicates)),
    ),
    Call(
        "median",
        _make_inputs,
        SIZES,
        lambda x: js.resample.median(x),
        {"NumPy": lambda x: partial(np.median, x)},
    ),
    Call(
        "quantile",
        _make_inputs,
        SIZES,
        lambda x: js.resample.quantile(x, np.array([0.1, 0.9])),
        {"NumPy": lambda x: partial(np.quantile, x, [0.1, 0.9])},
    ),
    Call(
        "average_uniqueness",
        _make_inputs,
        SIZES,
        lambda first: js.resample.average_uniqueness(first, first + BLOCK_LENGTH - 1),
        {"NumPy": lambda first: partial(_compute_uniqueness, first, first + BLOCK_LENGTH - 1)},
        use_jit=False,
    ),
    Call(
        "KFold.split",
        _make_inputs,
        SIZES,
        lambda x: _count_test_rows(js.resample.KFold(), x),
        _make_splitter_baseline("KFold", shuffle=True),
        use_jit=False,
    ),
    Call(
        "GroupFold.split",
        _make_inputs,
        SIZES,
        lambda x, groups: _count_test_rows(js.resample.GroupFold(groups, 5), x),
        _make_splitter_baseline("GroupKFold", True),
        use_jit=False,
    ),
    Call(
        "TimeFold.split",
        _make_inputs,
        SIZES,
        lambda x: _count_test_rows(js.resample.TimeFold(), x),
        use_jit=False,
    ),
    Call(
        "PurgedFold.split",
        _make_inputs,
        SIZES,
        lambda x, first: _count_test_rows(js.resample.PurgedFold(first, first + BLOCK_LENGTH), x),
        use_jit=False,
    ),
]
