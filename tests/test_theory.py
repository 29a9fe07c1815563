import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

from jaxstat import theory
from tests.support import load_reference

REFERENCE = load_reference("vote")


def get_column(name, rows=REFERENCE["rows"]):
    return np.array([row[name] for row in rows], float)


@pytest.mark.parametrize(("use_float64", "rtol"), [(True, 1e-9), (False, 2e-7)])
def test_formulas_match_exact_fractions(use_float64, rtol):
    p = np.where(get_column("p") == 0.3333333333, 1 / 3, get_column("p"))
    arguments = p, get_column("N"), get_column("k")
    with jax.enable_x64(use_float64):
        lower, upper = theory.vote_bounds(*arguments)
        actual = {"p_more_than_half": lower, "p_more_than_N_over_k": upper}
        actual["accuracy_errors_spread_evenly"] = theory.vote_accuracy(*arguments)
        actual["accuracy_errors_on_one_class"] = theory.vote_accuracy(*arguments, errors="one")
        for name, values in actual.items():
            assert_allclose(values, get_column(name), rtol=rtol, err_msg=name)
        thresholds = np.nan_to_num(get_column("N_threshold"), nan=np.inf)
        assert_allclose(theory.vote_threshold(p, arguments[2]), thresholds, rtol=rtol)
        *inputs, variance = (
            get_column(n, REFERENCE["variance_of_mean"]) for n in ("sigma", "rho", "N", "variance")
        )
        assert_allclose(theory.variance_of_mean(*inputs), variance, rtol=rtol)


@given(st.floats(0, 1), st.integers(1, 9), st.integers(2, 5))
def test_vote_accuracy_matches_enumeration(p, num_members, num_classes):
    p = round(p, 3)
    wrong_counts = itertools.product(range(num_members + 1), repeat=num_classes - 1)
    votes = np.array([(num_members - sum(counts), *counts) for counts in wrong_counts])
    votes = votes[votes[:, 0] >= 0]
    class_probabilities = np.r_[p, np.full(num_classes - 1, (1 - p) / (num_classes - 1))]
    num_orders = special.factorial(num_members) / special.factorial(votes).prod(1)
    probabilities = num_orders * (class_probabilities**votes).prod(1)
    is_maximum = votes == votes.max(1, keepdims=True)
    expected = probabilities @ (is_maximum[:, 0] / is_maximum.sum(1))
    assert_allclose(theory.vote_accuracy(p, num_members, num_classes), expected, atol=1e-6)


def test_vote_of_random_classifiers_is_random():
    num_classes = np.array([2, 3, 10, 100])
    actual = theory.vote_accuracy(1 / num_classes, np.c_[[1, 37, 5000]], num_classes)
    assert_allclose(actual, np.tile(1 / num_classes, (3, 1)), rtol=1e-6)


def test_vote_accuracy_is_differentiable():
    # Three voters are correct with probability 3p² - 2p³.
    gradient = jax.jit(jax.grad(lambda p: theory.vote_accuracy(p, 3)))(0.7)
    assert_allclose(gradient, 6 * 0.7 * 0.3, rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.vote_accuracy(60, 5), "p is 60"),
        (lambda: theory.vote_bounds(0.6, [5, 2.5]), r"num_members\[1\] is 2.5"),
        (lambda: theory.vote_threshold(0.6, 1), "num_classes is 1"),
        (lambda: theory.variance_of_mean(1, -0.5, 10), "rho must be at least"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
