import itertools
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxstat import resample as rs
from jaxstat._core.numerics import variates
from tests.support import assert_frequencies, map_over_keys

NUM_ROWS = 12
LABELS = np.array(list("abacbbcaacbb"))
SCHEMES = {
    "bootstrap": rs.Bootstrap(),
    "bayesian": rs.Bayesian(),
    "subsample": rs.Subsample(0.5),
    "stratified": rs.Stratified(LABELS),
    "grouped": rs.Grouped(LABELS),
    "equal groups": rs.Grouped(np.arange(NUM_ROWS) % 4),
    "block": rs.Block(5),
    "sequential": rs.Sequential(np.arange(NUM_ROWS), np.arange(NUM_ROWS) + 2),
}


def sample_weights(scheme, num_rows, num_resamples=20_000, **options):
    return map_over_keys(lambda key: scheme.weights(key, num_rows, **options), num_resamples)


@pytest.mark.parametrize("name", SCHEMES)
def test_indices_and_weights_agree_under_jit_and_pickle(name):
    scheme, seed = SCHEMES[name], 3
    weights = scheme.weights(jax.random.key(seed), NUM_ROWS)
    sample_under_jit = jax.jit(lambda scheme: scheme.weights(jax.random.key(seed), NUM_ROWS))
    assert_allclose(sample_under_jit(pickle.loads(pickle.dumps(scheme))), weights, rtol=1e-6)
    if name in ("bayesian", "grouped"):
        with pytest.raises(ValueError, match="has no row indices"):
            scheme.indices(jax.random.key(seed), NUM_ROWS)
    else:
        indices = scheme.indices(jax.random.key(seed), NUM_ROWS)
        assert_array_equal(np.bincount(indices, minlength=NUM_ROWS), weights)


def test_bootstrap_counts_are_multinomial_over_row_copies():
    outcomes = [c for c in itertools.product(range(5), repeat=4) if sum(c) == 4]
    for copies in (None, [2, 0, 1, 1]):
        distribution = stats.multinomial(4, np.divide(copies or [1] * 4, 4))
        sample = sample_weights(rs.Bootstrap(), 4, sample_weight=copies)
        assert_frequencies(sample, {outcome: distribution.pmf(outcome) for outcome in outcomes})
    integer_weighted = sample_weights(rs.Bootstrap(), 2, sample_weight=[5, 2])
    assert_frequencies(
        integer_weighted, {(k, 7 - k): stats.binom.pmf(k, 7, 5 / 7) for k in range(8)}
    )
    fractionally_weighted = sample_weights(rs.Bootstrap(), 2, sample_weight=[0.25, 0.125])
    assert_frequencies(fractionally_weighted, {(0.5, 0): 0.25, (0.25, 0.125): 0.5, (0, 0.25): 0.25})


def test_row_indices_have_no_modulo_bias():
    # With a bound of 3 * 2**29, one 32-bit word would give one residue the probability 2/8.
    sample = map_over_keys(lambda key: variates.sample_integers(key, 1, 3 * 2**29), 20_000)
    assert sample.min() >= 0
    assert sample.max() < 3 * 2**29
    assert_frequencies(sample % 3, {(k,): 1 / 3 for k in range(3)})


@pytest.mark.parametrize("copies", [None, [3, 0, 1, 2]])
def test_bayesian_weights_are_dirichlet(copies):
    sample, shapes = sample_weights(rs.Bayesian(), 4, sample_weight=copies), copies or [1] * 4
    assert_allclose(sample.sum(1), sum(shapes), rtol=1e-5)
    distribution = stats.beta(shapes[0], sum(shapes[1:]))
    assert stats.kstest(sample[:, 0] / sum(shapes), distribution.cdf).pvalue > 1e-3
    assert_array_equal((sample > 0).all(0), np.array(shapes) > 0)


@pytest.mark.parametrize("copies", [None, [40, 0, 1, 3, 2]])
def test_subsamples_are_hypergeometric(copies):
    population = copies or [1] * 5
    num_draws = round(0.4 * sum(population))
    distribution = stats.multivariate_hypergeom(population, num_draws)
    outcomes = [
        c for c in itertools.product(*(range(n + 1) for n in population)) if sum(c) == num_draws
    ]
    sample = sample_weights(rs.Subsample(0.4), 5, sample_weight=copies)
    assert_frequencies(sample, {outcome: distribution.pmf(outcome) for outcome in outcomes})


def test_stratified_resample_preserves_label_positions_and_totals():
    scheme = SCHEMES["stratified"]
    rows = map_over_keys(lambda key: scheme.indices(key, NUM_ROWS), 20_000)
    assert (LABELS[rows] == LABELS).all()
    assert_frequencies(
        rows[:, [3, 6]], dict.fromkeys(itertools.product([3, 6, 9], repeat=2), 1 / 9)
    )
    sample = sample_weights(rs.Stratified([7, 2, 7, 2, 5]), 5, sample_weight=[1, 0, 2, 4, 0])
    assert_frequencies(
        sample, {(k, 0, 3 - k, 4, 0): stats.binom.pmf(k, 3, 1 / 3) for k in range(4)}
    )


def test_grouped_resample_draws_complete_eligible_groups():
    scheme = rs.Grouped(pd.Series(["x", "y", "x", "z"], dtype="category"))
    distribution = stats.multinomial(3, [1 / 3] * 3)
    outcomes = [c for c in itertools.product(range(4), repeat=3) if sum(c) == 3]
    assert_frequencies(
        sample_weights(scheme, 4),
        {(x, y, x, z): distribution.pmf([x, y, z]) for x, y, z in outcomes},
    )
    sample = sample_weights(
        scheme, 4, eligible=[False, False, True, True], sample_weight=[1, 1, 3, 1]
    )
    assert_frequencies(sample, {(0, 0, 6, 0): 0.25, (0, 0, 3, 1): 0.5, (0, 0, 0, 2): 0.25})
    assert_array_equal(scheme.out_of_bag([1, 0, 0, 0]), [False, True, False, True])


def test_blocks_are_circular_and_skip_ineligible_rows():
    blocks = [[(s + i) % 5 for i in range(3)] for s in range(5)]
    expected = {(*a, *b[:2]): 1 / 25 for a in blocks for b in blocks}
    assert_frequencies(map_over_keys(lambda key: rs.Block(3).indices(key, 5), 20_000), expected)
    eligible = np.array([1, 0, 1, 1, 0, 1, 1], bool)
    sample = sample_weights(rs.Block(3), 7, eligible=eligible)
    probabilities = {}
    for rows, probability in expected.items():
        counts = tuple(np.bincount(np.flatnonzero(eligible)[list(rows)], minlength=7))
        probabilities[counts] = probabilities.get(counts, 0) + probability
    assert_frequencies(sample, probabilities)


@given(st.lists(st.booleans(), min_size=NUM_ROWS, max_size=NUM_ROWS))
def test_out_of_bag_rows_have_no_related_row_in_the_resample(is_drawn):
    rows = np.arange(NUM_ROWS)
    distances = np.abs(rows[:, None] - rows)
    related = {
        "grouped": LABELS[:, None] == LABELS,
        "block": distances < 5,
        "sequential": distances <= 2,
        "equal groups": distances % 4 == 0,
    }
    for name, scheme in SCHEMES.items():
        assert_array_equal(
            scheme.out_of_bag(is_drawn), ~(related.get(name, distances == 0) @ is_drawn)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: rs.Grouped([1, 2, 2]).weights(key, 4), "groups has 3 entries.* 4 rows"),
        (lambda key: rs.Stratified([1, 2, 2]).indices(key, 2), "labels has 3 entries.* 2 rows"),
        (lambda key: rs.Grouped(["a", None]), r"groups\[1\] is missing"),
        (lambda key: rs.Grouped(["a", np.nan]), r"groups\[1\] is missing"),
        (
            lambda key: rs.Grouped(pd.Series(["a", pd.NA], dtype="string")),
            r"groups\[1\] is missing",
        ),
        (lambda key: rs.Stratified([1.0, 2.0, np.nan]), r"labels\[2\] is missing"),
        (lambda key: rs.Stratified(np.eye(3)), "one label per row"),
        (lambda key: rs.Subsample(1.5), "fraction is 1.5"),
        (lambda key: rs.Block(0), "length must be"),
        (lambda key: rs.Block(9).weights(key, 9), "length is 9"),
        (lambda key: rs.Bootstrap().weights(key, 3, eligible=[True]), "eligible has shape"),
        (lambda key: rs.Bootstrap().weights(key, 3, eligible=[0, 1, 2]), r"eligible\[2\]"),
        (lambda key: rs.Bootstrap().weights(key, 2, eligible=[False] * 2), "no row to draw"),
        (lambda key: rs.Bootstrap().weights(key, 2, sample_weight=[1, 1e10]), "divide them"),
        (lambda key: rs.Bootstrap().weights(key, 10**12), "at most"),
        (lambda key: rs.Bootstrap().weights(0, 3), "key comes first"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(jax.random.key(0))
