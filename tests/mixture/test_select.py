"""`mixture.select` by BIC and ICL on small data, against the best known fits."""

import itertools
import pickle
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.random import key
from numpy.testing import assert_allclose
from scipy import special
from sklearn.datasets import load_breast_cancer, load_wine

import jaxstat as js
from jaxstat.mixture import select
from jaxstat.mixture._api import selection
from tests import support
from tests.mixture.em_support import (
    assert_reference_optimum,
    assert_reports_model_likelihood,
    pad_rows,
)
from tests.support import get_parameters, make_blobs

pytestmark = pytest.mark.optimized

FAITHFUL = js.datasets.faithful()
NUM_ROWS = len(FAITHFUL)
# The result of `fit(key(0), load_wine().data, 3)`.
WINE_FIT_LOG_LIKELIHOOD = -2781.2441


def select_padded(x, seed=0, **options):
    """Use the shape of Old Faithful and up to 4 components, so that cases share programs."""
    return select(key(seed), **pad_rows(x, NUM_ROWS) | {"num_components": [1, 2, 3, 4]} | options)


def make_clusters(num_clusters):
    centers = np.array([[0, 0], [7, 7], [14, 0], [21, 7]])[np.arange(NUM_ROWS) % num_clusters]
    return centers + np.random.default_rng(0).normal(size=(NUM_ROWS, 2))


def assert_all_report_model_likelihood(result, x, tolerance=0.01):
    for (num_components, covariance), candidate in result.fits.items():
        assert_reports_model_likelihood(candidate, x, num_components, covariance, tolerance)


def test_grid_compiles_one_loop_and_reaches_the_iris_optima(compilations):
    x = js.datasets.iris()
    result = select(key(0), x, num_components=[1, 2, 3, 4])
    assert [event["fun_name"] for event in compilations].count("jit(_run_strides)") == 1
    assert result.chosen == (2, "full")
    assert result.best.bic == result.table["bic"][~result.table["collapsed"]].min()
    result = pickle.loads(pickle.dumps(result))
    assert_all_report_model_likelihood(result, x)
    for candidate in result.fits.values():
        assert_reference_optimum(candidate, "iris", x)


@pytest.mark.parametrize(("num_distinct_rows", "max_size"), [(4, 4), (20, 9)])
def test_default_grid(monkeypatch, num_distinct_rows, max_size):
    monkeypatch.setattr(selection, "search_grid", search_grid := Mock(side_effect=StopIteration))
    x = FAITHFUL[np.arange(NUM_ROWS) % num_distinct_rows]
    with pytest.raises(StopIteration):
        select_padded(x, num_components=None)
    expected = set(itertools.product(range(1, max_size + 1), support.COVARIANCE_TYPES))
    assert set(search_grid.call_args.args[2]) == expected


@pytest.mark.parametrize("seed", range(3))
def test_old_faithful_reaches_the_reference_optima(seed):
    result = select_padded(FAITHFUL, seed)
    assert result.chosen == (3, "tied")
    for candidate in result.fits.values():
        assert_reference_optimum(candidate, "faithful", FAITHFUL)


def test_icl_prefers_separated_clusters():
    result = select_padded(FAITHFUL, criterion="icl", covariance=["full", "tied"])
    assert result.chosen == (2, "full")
    tied = result.fits[3, "tied"]
    log_joint = support.compute_log_joint(FAITHFUL, *get_parameters(tied.model))
    expected = float(tied.bic) - 2 * special.log_softmax(log_joint, 1).max(1).sum()
    assert_allclose(result.table["icl", "3 tied"], expected, rtol=1e-5)


@settings(max_examples=4)
@given(seed=st.integers(0, 2**31), is_rounded=st.booleans())
def test_every_candidate_reports_the_likelihood_of_its_model(seed, is_rounded):
    rng = np.random.default_rng(seed)
    x = support.draw_rows(rng, *support.make_random_mixture(rng, 3, 2), NUM_ROWS)
    x = np.round(x) if is_rounded else x
    with support.ignore_convergence_warnings():
        assert_all_report_model_likelihood(select_padded(x, seed, num_components=[2, 4]), x)


def test_breast_cancer_selects_full_covariance():
    x = load_breast_cancer().data
    with support.ignore_convergence_warnings():
        result = select(key(0), x, num_components=[1, 2, 3], covariance=["full", "diag"])
    assert result.chosen[1] == "full"
    assert_all_report_model_likelihood(result, x, tolerance=0.5)


def test_wine_candidate_is_no_worse_than_fit():
    x = load_wine().data
    with support.ignore_convergence_warnings():
        result = select(key(0), x, num_components=[3, 4], covariance=["full", "diag"])
    assert result.fits[3, "full"].log_likelihood > WINE_FIT_LOG_LIKELIHOOD - 0.01


def test_selection_is_invariant_to_units():
    x = make_clusters(3)
    expected = select_padded(x)
    assert expected.chosen[0] == 3
    rescaled = select_padded(1e-5 * x + 1e3)
    assert rescaled.chosen == expected.chosen
    expected_bic = float(expected.best.bic) + 4 * NUM_ROWS * np.log(1e-5)
    assert_allclose(rescaled.best.bic, expected_bic, atol=0.05)
    stretched = select_padded(x * [1e-6, 1e6], covariance=["full", "tied", "diag"])
    for candidate in (3, "full"), (3, "tied"), (3, "diag"):
        assert_allclose(stretched.fits[candidate].bic, expected.fits[candidate].bic, atol=0.05)


def test_selection_is_robust_to_rounding_outliers_and_unused_rows():
    x = make_clusters(3)
    assert select_padded(np.round(x)).chosen[0] == 3
    x[0] = np.nan
    assert select_padded(x, sample_weight=np.r_[0, np.ones(NUM_ROWS - 1)]).chosen[0] == 3
    x = make_clusters(2)
    x[0] = 1e6
    with pytest.warns(js.ConvergenceWarning, match="collapsed"):
        assert select_padded(x).chosen[0] == 3


def test_best_at_the_boundary_of_the_range_warns():
    with pytest.warns(js.ConvergenceWarning, match="num_components, 4, .* also try more"):
        result = select_padded(make_clusters(4), num_components=[2, 4])
    with pytest.raises(ValueError, match='criterion="evidence"'):
        _ = result.posterior


def select_one_column(values):
    """Add a constant column, which is redundant for these covariance types."""
    return select_padded(np.c_[values, np.zeros(len(values))], covariance=["full", "tied"])


def test_count_data_gets_no_component_per_value():
    assert select_one_column(np.random.default_rng(0).poisson(5, 82)).chosen[0] <= 2


def test_few_isolated_rows_are_a_cluster():
    with support.ignore_convergence_warnings():
        result = select_one_column(js.datasets.galaxies()).fits[3, "full"]
    assert not np.any(result.collapsed)
    assert_allclose(82 * np.asarray(result.model.weights), [7, 72, 3], atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: select(key(0), x, num_components=[]), "num_components is empty"),
        (lambda x: select(key(0), x, num_components=[1, 2.5]), "must be an integer"),
        (lambda x: select(key(0), x[:3], num_components=4), "only 3 distinct rows"),
        (lambda x: select(key(0), x, covariance=["full", "round"]), "covariance must be one of"),
        (lambda x: select(key(0), x, criterion="aic"), "criterion must be one of"),
        (
            lambda x: select(key(0), x, prior=js.mixture.Prior(1, [0, 0], 1, 4, 1)),
            "prior .* criterion",
        ),
        (jax.jit(lambda x: select(key(0), x)), "cannot run under jit"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_blobs())
