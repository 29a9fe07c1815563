"""The contents of figures and tables, read from their artists and HTML."""

import dataclasses
import io
import math
from xml.etree import ElementTree

import jax
import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxstat as js
from jaxstat._core.table import Table
from tests import support
from tests.serialization import reference_values
from tests.serialization.supplementary_values import DATA_DIRECTORY

SPECIAL_NAMES = ["_$\\frac{$", "<b>&amp;"]
ROWS = js.datasets.faithful()[:40] + reference_values.EPOCH
X, Y = reference_values.X, reference_values.Y
MIXTURE_PARAMETERS = [0.4, 0.6], [[0, 0], [3, 1]], [[[1, -0.8], [-0.8, 2]], [[1, 0.5], [0.5, 1]]]


def predict_proportional(slope, x):
    return slope * x[:, 0]


@dataclasses.dataclass(frozen=True)
class SlopeLearner:
    """Regression through the origin, which compiles faster than `Linear`."""

    def prepare(self, x, sample_weight):
        return x[:, 0]

    def fit(self, key, x, y, sample_weight):
        slope = (sample_weight * x) @ y / (sample_weight @ x**2)
        return jax.tree_util.Partial(predict_proportional, slope)


@pytest.fixture(scope="module")
def results():
    """Most results are loaded, so that their fits are not compiled."""
    values = js.load(DATA_DIRECTORY / "version_1.npz", code=reference_values.CODE)
    learner, key, x = SlopeLearner(), jax.random.key(0), X[:, 0]
    return values | {
        "bag": js.ensemble.bag(jax.random.clone(key), learner, x, Y, num_resamples=8),
        "named stack": js.ensemble.stack(
            jax.random.clone(key), {SPECIAL_NAMES[0]: learner}, x, Y, folds=3
        ),
        "decomposition": js.ensemble.bias_variance(
            jax.random.clone(key), learner, x, Y, num_repeats=8
        ),
    }


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def make_arguments(results):
    rows, frame = (pd.DataFrame(values, columns=SPECIAL_NAMES) for values in (ROWS, X))
    x_and_y = frame[SPECIAL_NAMES[0]], pd.Series(Y, name=SPECIAL_NAMES[1])
    return {
        "band": (results["smooth posterior"], *x_and_y),
        "beliefs": ([results["coin"], js.conjugate.BetaBernoulli(0.5, 0.5)],),
        "bias_variance": (dict.fromkeys(SPECIAL_NAMES, results["decomposition"]),),
        "blend": (results["named stack"], *x_and_y),
        "bootstrap": (results["bootstrap"],),
        "curves": (jax.random.key(0), results["smooth posterior"], *x_and_y),
        "density": (results["posterior"], rows),
        "ellipses": (results["posterior"], rows),
        "em_densities": (frame, js.mixture.GaussianMixture(*MIXTURE_PARAMETERS)),
        "em_trace": (results["fit"],),
        "gibbs_path": (
            dict(zip(SPECIAL_NAMES, X.T[:, None], strict=True)),
            lambda a, b: -(a**2) - b**2,
        ),
        "members": (results["bag"], *x_and_y),
        "out_of_bag": (results["bag"], X[:, 0], Y),
        "responsibilities": (results["fit"], rows),
        "selection": (results["selection"],),
        "term": (results["smooth"], frame, SPECIAL_NAMES[0]),
        "variance_of_mean": (),
        "vote_accuracy": (),
        "weights": (results["named stack"],),
    }


@pytest.mark.parametrize("name", js.plot.__all__)
def test_figure_draws_on_given_axes_without_changing_global_state(results, name):
    figure, ax = plt.subplots()
    initial_settings = dict(mpl.rcParams)
    assert getattr(js.plot, name)(*make_arguments(results)[name], ax=ax) is ax
    figure.savefig(io.BytesIO())  # Names that were parsed as mathematics would fail here.
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    assert ax.has_data()
    assert (dict(mpl.rcParams), plt.get_fignums()) == (initial_settings, [figure.number])


def test_legend_includes_label_with_leading_underscore(results):
    texts = js.plot.blend(results["named stack"], X[:, 0], Y).get_legend().get_texts()
    assert [text.get_text() for text in texts] == [
        f"{SPECIAL_NAMES[0]}, weight 1.00",
        "weighted sum",
    ]


def test_ellipses_are_at_chi_squared_quantile():
    ax = js.plot.ellipses(
        js.mixture.GaussianMixture(*MIXTURE_PARAMETERS), X, columns=(1, 0), level=0.9
    )
    for line, mean, covariance in zip(ax.lines, *MIXTURE_PARAMETERS[1:], strict=True):
        offsets = line.get_xydata()[:, ::-1] - mean
        distances = (offsets @ np.linalg.inv(covariance) * offsets).sum(1)
        assert_allclose(distances, stats.chi2(2).ppf(0.9), 1e-5)


def test_density_is_marginal_of_column():
    grid, densities = (
        js.plot.density(js.mixture.GaussianMixture(*MIXTURE_PARAMETERS), X, column=1)
        .lines[-1]
        .get_data()
    )
    expected = 0.4 * stats.norm(0, math.sqrt(2)).pdf(grid) + 0.6 * stats.norm(1).pdf(grid)
    assert_allclose(densities, expected, 1e-4)


def test_em_densities_match_reference_em():
    ax = js.plot.em_densities(X, js.mixture.GaussianMixture(*MIXTURE_PARAMETERS), steps=[2])
    parameters = support.run_em_step(X, *support.run_em_step(X, *map(np.array, MIXTURE_PARAMETERS)))
    grid, densities = ax.lines[0].get_data()
    expected = (
        stats.norm(parameters[1][:, 0], np.sqrt(parameters[2][:, 0, 0])).pdf(grid[:, None])
        @ parameters[0]
    )
    assert_allclose(densities, expected, 1e-3)


def test_gibbs_path_updates_variables_in_order():
    draws = {"b": [[0.0, 1.0, 3.0]], "a": [[5.0, 6.0, 4.0]]}
    ax = js.plot.gibbs_path(draws, lambda b, a: -(b**2) - a**2)
    assert ax.lines[0].get_path().vertices.tolist() == [[0, 5], [1, 5], [1, 6], [3, 6], [3, 4]]


def test_out_of_bag_curve_uses_leading_members(results):
    bag = results["bag"]
    predictions = np.asarray(bag.predict_members(X[:, 0]))
    out_of_bag_predictions = np.ma.array(
        predictions, mask=[np.asarray(bag.resample(i)) > 0 for i in range(8)]
    )
    expected = [((out_of_bag_predictions[:size].mean(0) - Y) ** 2).mean() for size in range(1, 9)]
    assert_allclose(js.plot.out_of_bag(bag, X[:, 0], Y).lines[0].get_ydata(), expected, 1e-4)


def test_bootstrap_lines_show_estimate_and_interval(results):
    result = results["bootstrap"]
    ax = js.plot.bootstrap(result, level=0.8, method="percentile")
    expected = [result.estimate, *np.quantile(result.replicates, [0.1, 0.9])]
    assert_allclose([line.get_xdata()[0] for line in ax.lines], expected, 0, 0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda results: js.plot.band(results["smooth"], X, Y), "use plot.term"),
        (
            lambda results: js.plot.density(results["fit"], ROWS, column="wait"),
            "column must be one of",
        ),
        (lambda results: js.plot.density(results["posterior"].draws, ROWS), "must be one mixture"),
        (
            lambda results: js.plot.ellipses(results["fit"], Y),
            "x has 1 columns, but the model has 2",
        ),
        (
            lambda results: js.plot.blend(results["bag"], X[:, 0], Y),
            "must be a stack or an average",
        ),
    ],
)
def test_invalid_input_raises_before_opening_figure(results, call, message):
    with pytest.raises(ValueError, match=message):
        call(results)
    assert not plt.get_fignums()


def parse_cells(html):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


@pytest.mark.parametrize(
    ("name", "column", "get_expected"),
    [
        ("fit", "mean[0]", lambda fit: fit.model.means[:, 0]),
        ("run", "mean", lambda run: run.draws.mean((0, 1))),
        ("selection", "bic", lambda selection: [fit.bic for fit in selection.fits.values()]),
        ("smooth", "tau[1]", lambda fit: fit.tau[1:]),
        ("bootstrap", "standard_error", lambda result: [result.standard_error]),
        ("named stack", "weight", lambda stack: [1, 1]),
        ("average", "weight", lambda average: average.weights),
        ("subsets", "inclusion", lambda subsets: subsets.inclusion),
        ("validation", "error", lambda result: result.fold_errors),
        ("decomposition", "variance", lambda result: result.variance),
    ],
)
def test_result_converts_to_html_and_pandas(results, name, column, get_expected):
    frame, (headers, *rows) = results[name].to_pandas(), parse_cells(results[name]._repr_html_())
    assert_allclose(frame[column], np.asarray(get_expected(results[name])), 1e-5)
    assert (headers[1:], [row[0] for row in rows]) == (list(frame.columns), list(frame.index))
    assert_allclose([float(row[headers.index(column)]) for row in rows], frame[column], 0.05, 0.01)


def test_batched_result_has_no_table(results):
    assert results["posterior"].draws._repr_html_() is None
    with pytest.raises(ValueError, match="is a batch"):
        results["posterior"].draws.to_pandas()


@given(st.text() | st.sampled_from([*SPECIAL_NAMES, "</table><script>", "a\nb\x1b[2J"]))
def test_table_escapes_names(name):
    table = Table((name,), {name: np.ones(1)}, {name: ".0f"})
    expected_text = name if name.isprintable() else ascii(name)[1:-1]
    assert parse_cells(table._repr_html_(SPECIAL_NAMES[1])) == [
        ["", expected_text],
        [expected_text, "1"],
    ]
    assert len(repr(table).splitlines()) == 2
    assert table.to_pandas().index.tolist() == [name]
