"""Every model's rules for frames, dtypes and keys. The tests share one shape and its programs."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat._core.data.checksum import compute_checksum, is_same_checksum
from tests.support import fit_learner

RNG = np.random.default_rng(0)
X = np.c_[RNG.integers(20, size=60) + 40 * (np.arange(60) % 2), RNG.integers(30, size=60)] * 1.0
Y = np.round(X[:, 0] / 4 + RNG.normal(size=60))

FRAME = pd.DataFrame(X, columns=["a", "b"])
TIMES = 1.7e9 + X + 0.25


def fit_models(x):
    """By name, a model of `x` and its method that takes rows."""
    regression = js.conjugate.LinearRegression(np.zeros(2), 100.0, noise_variance=1.0)
    normal = js.conjugate.NormalInverseWishart(np.mean(np.asarray(x), 0), 1.0, 4.0, 100.0)
    return {
        "mixture": (js.mixture.fit(jax.random.key(0), x, 2).model, "log_prob"),
        "spline": (js.spline.fit(x, Y, num_basis=6, tau=1.0), "predict"),
        "regression": (regression.update(x, Y), "predict"),
        "normal": (normal.update(x), "log_predictive"),
        "learner": (fit_learner(js.learners.Linear(), x, Y), "predict"),
        "bag": (js.ensemble.bag(jax.random.key(0), js.learners.Linear(), x, Y), "predict"),
    }


@pytest.fixture(scope="module")
def models():
    return fit_models(FRAME)


@given(st.permutations(["a", "b", "text", "other"]), st.sampled_from([pd, pl]))
def test_permuted_and_extra_columns_change_nothing(models, order, library):
    columns = {"a": X[:, 0], "b": X[:, 1], "text": ["red"] * 60, "other": np.full(60, np.nan)}
    frame = library.DataFrame({name: columns[name] for name in order})
    for name, (model, method) in models.items():
        expected = getattr(model, method)(X)
        for copy in model, jax.device_get(model), jax.tree.map(lambda leaf: leaf, model):
            assert_array_equal(getattr(copy, method)(frame), expected, name)


@given(st.text(max_size=3).filter(lambda label: label not in ("a", "b")) | st.integers(0, 1))
def test_a_renamed_column_is_named_as_missing(models, label):
    for model, method in models.values():
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            getattr(model, method)(FRAME.rename(columns={"b": label}))


def test_integer_labels_are_names_and_duplicates_are_rejected():
    model = js.mixture.fit(jax.random.key(0), pd.DataFrame(X), 2).model
    assert_array_equal(model.log_prob(pd.DataFrame(X)[[1, 0]]), model.log_prob(X))
    with pytest.raises(ValueError, match="several columns named 'a'"):
        js.spline.fit(FRAME.set_axis(["a", "a"], axis=1), Y)


def test_derived_models_keep_their_names(models):
    model, spline_fit, swapped = models["mixture"][0], models["spline"][0], FRAME[["b", "a"]]
    prior = js.mixture.Prior(1, [30.0, 15.0], 0.01, 4, 10.0)
    statistics = js.mixture.statistics(model, swapped)
    updated = prior.update(statistics + statistics).mode()
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_array_equal(updated.log_prob(swapped), updated.log_prob(X))
    assert_array_equal(model.condition("b", swapped).means, model.condition(1, X[:, 1]).means)
    assert_array_equal(model.impute(swapped.assign(text="red")), X[:, ::-1])
    assert_array_equal(spline_fit.term("b").predict(FRAME), spline_fit.term(1).predict(X[:, 1]))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        spline_fit.term("b").predict(FRAME["a"])


def test_errors_name_the_column(models):
    categorical = FRAME.assign(b=pd.Categorical([1, 2, None] * 20))
    for model, method in models.values():
        with pytest.raises(ValueError, match=r"Column 'b' of \w+ is categorical"):
            getattr(model, method)(categorical)
        with pytest.raises(ValueError, match=r"\[0, 'b'\] is inf"):
            getattr(model, method)(FRAME.assign(b=np.inf))


def test_boolean_and_nullable_columns_are_numbers(models):
    model, flags = models["mixture"][0], X[:, 1] > 10
    expected = model.log_prob(np.c_[X[:, 0], flags])
    for frame in FRAME.assign(b=flags), FRAME.assign(b=flags).convert_dtypes():
        assert_array_equal(model.log_prob(frame), expected)


def test_traced_input_is_rejected_where_float32_cannot_resolve_the_model(models):
    for name, (model, method) in fit_models(TIMES).items():
        with pytest.raises(ValueError, match="float32, which cannot resolve"):
            jax.eval_shape(getattr(model, method), TIMES)
        with pytest.raises(ValueError, match="float32, which cannot resolve"):
            jax.eval_shape(lambda model, x, call=method: getattr(model, call)(x), model, TIMES)
        assert jax.eval_shape(getattr(models[name][0], method), X).shape == (60,)


def make_aligned(values):
    """A float32 copy that JAX can use in place."""
    values = np.asarray(values, np.float32)
    buffer = np.empty(values.nbytes + 64, np.uint8)
    aligned = np.ndarray(values.shape, np.float32, buffer, -buffer.ctypes.data % 64)
    aligned[...] = values
    return aligned


def test_models_do_not_alias_their_input():
    eye, key = np.eye(2), jax.random.key(0)
    cases = [
        (js.mixture.GaussianMixture, [0.5, 0.5], X[:2], [eye, eye]),
        (js.mixture.Prior, [1, 2], [0, 1], 1, 4, eye),
        (js.conjugate.NormalInverseWishart, [0, 1], 1, 4, eye),
        (js.conjugate.BetaBernoulli, 1, 2),
        (js.conjugate.DirichletCategorical, [1, 2]),
        (lambda *prior: js.conjugate.LinearRegression(*prior, noise_variance=1), [0, 1], eye),
        (js.spline.BSpline, np.arange(8)),
        (lambda beta: js.spline.Curve(js.spline.BSpline(np.arange(8)), beta), np.arange(4)),
        (js.resample.Grouped, X[:, 1]),
        (js.resample.Sequential, np.arange(60), np.arange(60) + 2),
        (lambda y: js.resample.bootstrap(key, jax.numpy.std, y), Y),
        (js.learners.Linear().prepare, X[:, 0], np.ones(60)),
        (lambda *data: js.ensemble.bag(key, js.learners.Linear(), *data), X, Y),
    ]
    for index, (construct, *arguments) in enumerate(cases):
        arrays = list(map(make_aligned, arguments))
        leaves = jax.tree.leaves(construct(*arrays))
        for leaf in leaves:
            if isinstance(leaf, np.ndarray | jax.Array) and not str(leaf.dtype).startswith("key"):
                assert not any(np.shares_memory(np.asarray(leaf), a) for a in arrays), index


@given(st.permutations(range(60)), st.integers(0, 59))
def test_a_checksum_identifies_weighted_observations(order, index):
    values, counts = np.float32(Y + X[:, 0] / 7), np.float32(np.arange(60) % 3)
    checksum = compute_checksum(jax.device_put(values[None]), counts)
    repeated = np.repeat(values, counts.astype(int))[np.array(order)]
    assert is_same_checksum(checksum, compute_checksum(jax.device_put(repeated[None])))
    assert_allclose(checksum[0], 60)
    repeated[index] += 0.001
    assert not is_same_checksum(checksum, compute_checksum(jax.device_put(repeated[None])))


def make_read_only(array):
    array = np.asfortranarray(array)
    array.setflags(write=False)
    return array


def make_pandas(array, dtype):
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array.astype(int)).astype(dtype)


CONVERSIONS = {
    "nullable integers": lambda a: make_pandas(a, "Int64"),
    "nullable floats": lambda a: make_pandas(a, "Float64"),
    "Polars": lambda a: pl.Series(a.astype(int)) if a.ndim == 1 else pl.DataFrame(a.astype(int)),
    "read-only Fortran": make_read_only,
    "int8": lambda a: a.astype(np.int8),
    "float16": lambda a: a.astype(np.float16),
    "big-endian": lambda a: a.astype(">f8"),
}
CALLS = {
    "mixture": lambda key, x, y: js.mixture.fit(key, x, 2).model.log_prob(x),
    "spline": lambda key, x, y: js.spline.fit(x, y, num_basis=6, tau=1.0).predict(x),
    "bag": lambda key, x, y: js.ensemble.bag(key, js.learners.Linear(), x, y).predict(x),
    "bootstrap": lambda key, x, y: js.resample.bootstrap(key, jax.numpy.std, y).replicates,
}


@pytest.mark.parametrize("call", CALLS)
def test_every_input_type_gives_the_result_of_float64_arrays(call):
    expected = CALLS[call](jax.random.key(0), X, Y)
    for name, convert in CONVERSIONS.items():
        assert_array_equal(CALLS[call](jax.random.key(0), convert(X), convert(Y)), expected, name)
    assert_array_equal(CALLS[call](jax.random.PRNGKey(0), X, Y), expected)


def test_a_column_of_y_gives_a_column_of_predictions():
    for call in ("spline", "bag"):
        expected = CALLS[call](jax.random.key(0), X, Y)
        assert_allclose(CALLS[call](jax.random.key(0), X, pd.DataFrame(Y)), expected[:, None], 1e-6)


def test_missing_values_of_pandas_and_polars_are_nan():
    incomplete = np.where(np.arange(120).reshape(60, 2) % 7, X, np.nan)
    model = js.mixture.GaussianMixture([1.0], [[20.0, 10.0]], [100 * np.eye(2)])
    for frame in (
        pd.DataFrame(incomplete).astype("Int64"),
        pl.DataFrame(incomplete).fill_nan(None).cast(int),
    ):
        assert_array_equal(model.log_prob(frame), model.log_prob(incomplete))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_text_column_is_named(library):
    with pytest.raises(
        ValueError, match="'color' of x must be numeric, but contains the text 'red' in row 0"
    ):
        js.spline.fit(library.DataFrame({"size": X[:, 0], "color": ["red"] * 60}), Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.mixture.fit(X, 2),
        lambda: js.mixture.fit(X, num_components=2),
        lambda: js.mixture.gibbs(0, X, 2),
        lambda: js.mixture.select(X),
        lambda: js.spline.gibbs(X, Y),
        lambda: js.resample.bootstrap(np.mean, Y),
        lambda: js.ensemble.bag(js.learners.Linear(), X, Y),
        lambda: js.mixture.GaussianMixture([1.0], [0.0], [1.0]).sample(10),
    ],
)
def test_an_omitted_key_is_named(call):
    with pytest.raises(ValueError, match=r"key comes first.*jax\.random\.key\(0\)"):
        call()


@pytest.mark.parametrize("library", [pd, pl])
def test_a_frames_columns_are_matched_by_name(library, tmp_path):
    frame, reordered = (
        library.DataFrame({f"c{j}": X[:, j] for j in order}) for order in ([0, 1], [1, 0])
    )
    fit, spline_fit = (
        js.mixture.fit(jax.random.key(0), frame, 2),
        js.spline.fit(frame, Y, num_basis=6, tau=1.0),
    )
    js.save(tmp_path / "models", (fit.model, spline_fit))
    model, spline_fit = js.load(tmp_path / "models")
    assert_array_equal(model.log_prob(reordered), model.log_prob(X))
    assert_array_equal(model.impute(reordered), X[:, ::-1])
    assert_allclose(js.mixture.em(reordered, model).model.means, model.means, 1e-4)
    assert_array_equal(spline_fit.predict(reordered), spline_fit.predict(X))
    assert_array_equal(js.ensemble.average([spline_fit]).predict(reordered), spline_fit.predict(X))
    assert {"mean[c1]", "tau[c1]"} <= {*fit.table.columns, *spline_fit.table.columns}
    ax = js.plot.term(spline_fit, reordered, "c0", ax=Figure().subplots())
    grid, curve = ax.lines[0].get_data()
    assert_array_equal(curve, spline_fit.term(0).predict(grid))


def test_polars_times_and_lazy_frames_are_rejected():
    times = pl.DataFrame({"size": Y, "when": np.arange(60).astype("datetime64[D]")})
    with pytest.raises(ValueError, match="'when' of x contains Date values"):
        js.spline.fit(times, Y)
    with pytest.raises(ValueError, match=r"call its collect\(\)"):
        js.spline.fit(times.lazy(), Y)
