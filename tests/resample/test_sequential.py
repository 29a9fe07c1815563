import itertools
import math

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxstat import resample as rs
from tests.support import assert_frequencies, load_reference, map_over_keys

EVENTS = load_reference("resample")["events"]
FIRST, LAST = np.array(EVENTS["first"]), np.array(EVENTS["last"])


def make_indicator_matrix(first, last):
    bars = np.arange(max(last) + 1)
    return (np.c_[first] <= bars) & (bars <= np.c_[last])


def compute_next_probabilities(indicators, drawn, lengths=1):
    """Return the next draw's distribution (López de Prado, 2018), from the indicator matrix."""
    durations, concurrency = indicators * lengths, indicators[list(drawn)].sum(0)
    uniqueness = (durations / (1 + concurrency)).sum(1) / durations.sum(1)
    return uniqueness / uniqueness.sum()


def compute_sequence_probabilities(indicators, num_draws, lengths=1):
    def compute_probability(sequence):
        return math.prod(
            compute_next_probabilities(indicators, sequence[:i], lengths)[event]
            for i, event in enumerate(sequence)
        )

    sequences = itertools.product(range(len(indicators)), repeat=num_draws)
    return {sequence: compute_probability(sequence) for sequence in sequences}


INDICATORS = make_indicator_matrix(FIRST, LAST)
SEQUENCE_PROBABILITIES = compute_sequence_probabilities(INDICATORS, 3)


def test_three_events_are_drawn_with_the_exact_probabilities(x64):
    for step in EVENTS["next_draw"]:
        probabilities = compute_next_probabilities(INDICATORS, step["drawn"])
        assert_allclose(probabilities, step["probability"], atol=1e-9)
    scheme = rs.Sequential(FIRST, LAST)
    rows = map_over_keys(lambda key: scheme.indices(key, 3), 50_000)
    assert_frequencies(rows, SEQUENCE_PROBABILITIES)


def test_uniqueness_of_three_events_matches_the_exact_values(x64):
    def compute_uniqueness(counts):
        return rs.average_uniqueness(FIRST, LAST, sample_weight=counts)

    assert_allclose(compute_uniqueness(None), EVENTS["average_uniqueness"], atol=1e-9)
    counts = np.array([np.bincount(sequence, minlength=3) for sequence in SEQUENCE_PROBABILITIES])
    means = (counts * np.asarray(jax.jit(jax.vmap(compute_uniqueness))(counts))).mean(1)
    expected = EVENTS["full_sample"]
    assert_allclose(means.mean(), expected["mean_uniqueness_standard"], atol=1e-9)
    sequential_mean = means @ list(SEQUENCE_PROBABILITIES.values())
    assert_allclose(sequential_mean, expected["mean_uniqueness_sequential"], atol=1e-9)


def test_irregular_and_continuous_times_are_weighted_by_length():
    first, last = np.array([0, 90, 95, 400]), np.array([99, 400, 95, 1000])
    scheme = rs.Sequential(first, last, fraction=0.75)
    rows = map_over_keys(lambda key: scheme.indices(key, 4), 50_000)
    assert_frequencies(rows, compute_sequence_probabilities(make_indicator_matrix(first, last), 3))

    first, last = [0, 1, 1.2], [np.sqrt(2), np.pi, 1.2]
    indicators = np.array([[1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 1, 0]])
    lengths = np.array([1, np.sqrt(2) - 1, 1e-12, np.pi - np.sqrt(2)])
    scheme = rs.Sequential(first, last)
    assert_frequencies(
        map_over_keys(lambda key: scheme.indices(key, 3), 50_000),
        compute_sequence_probabilities(indicators, 3, lengths),
    )


def test_ineligible_events_do_not_affect_the_draws():
    first, last = [0, 0, 2, 4, 1], [5, 2, 3, 5, 1]
    eligible = np.array([0, 1, 1, 1, 0], bool)
    expected = {}
    for sequence, probability in SEQUENCE_PROBABILITIES.items():
        counts = (0, *np.bincount(sequence, minlength=3), 0)
        expected[counts] = expected.get(counts, 0) + probability
    # The three have a total uniqueness of 2.58, so either way they are drawn three times.
    for fraction in (1, "uniqueness"):
        scheme = rs.Sequential(first, last, fraction=fraction)
        sample = map_over_keys(lambda key, s=scheme: s.weights(key, 5, eligible=eligible), 20_000)
        assert_frequencies(sample, expected)


@pytest.mark.parametrize("scale", [1, 37])
def test_draws_across_many_rounds_have_the_conditional_distribution(scale):
    rng = np.random.default_rng(0)
    first = rng.integers(0, 150, 400) * scale
    last = first + rng.integers(0, 12 * scale, 400)
    scheme, indicators = rs.Sequential(first, last), make_indicator_matrix(first, last)
    fractions, ranks = indicators / indicators.sum(1, keepdims=True), []
    for rows in map_over_keys(lambda key: scheme.indices(key, 400), 12):
        rates = (1 / (1 + np.cumsum(indicators[rows], 0) - indicators[rows])) @ fractions.T
        # The randomized probability integral transform of each draw is uniform.
        drawn_rates = rates[np.arange(400), rows][:, None]
        below = (rates * (rates < drawn_rates)).sum(1)
        tied = (rates * (rates == drawn_rates)).sum(1)
        ranks.append((below + rng.random(400) * tied) / rates.sum(1))
    assert stats.kstest(np.ravel(ranks), "uniform").pvalue > 1e-3


def test_many_unsorted_datetime_events_are_drawn_exactly():
    # R4. Pairs of equal events, far apart: a pair drawn c times is next with odds 1 / (1 + c).
    num_pairs = 50_000
    pairs = np.random.default_rng(0).permutation(2 * num_pairs) // 2
    first = np.datetime64("2020-01-01", "ns") + (pairs * 10**12 + pairs % 7).astype("m8[ns]")
    scheme = rs.Sequential(first, first + np.timedelta64(90, "s"))
    drawn = pairs[np.asarray(scheme.indices(jax.random.key(0), len(pairs)))]
    # The fraction of pairs with c draws solves the mean-field differential equation.
    fractions = np.eye(20)[0]
    for _ in range(20_000):
        flow = fractions / np.arange(1, 21)
        flow *= 1e-4 / flow.sum()
        fractions += np.append(0, flow[:-1]) - flow
    actual = np.bincount(np.bincount(drawn, minlength=num_pairs), minlength=20) / num_pairs
    assert (np.abs(actual - fractions) < 4 * np.sqrt(fractions / num_pairs) + 5e-5).all()


def make_dates(day_offsets):
    return np.datetime64("2024-03-01") + np.array(day_offsets, "m8[D]")


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda t: t.astype(np.uint8),
        lambda t: t + 2**60,
        lambda t: t.astype(np.float32),
        lambda t: t * 0.1 + 1.7e6,
        lambda t: t * 1e-9,
        make_dates,
        lambda t: make_dates(t).tolist(),
        lambda t: make_dates(0).astype("M8[ns]") + t * np.timedelta64(5, "m"),
        lambda t: pd.Series(make_dates(t)).dt.tz_localize("Asia/Tokyo"),
        lambda t: pd.Series(make_dates(t + 7)).dt.tz_localize("America/New_York"),
        lambda t: (np.datetime64("2023-01") + t.astype("m8[M]")).astype("M8[ns]"),
        lambda t: pd.to_timedelta(t, "h"),
    ],
)
def test_time_representation_does_not_change_the_result(convert):
    first, last = convert(FIRST), convert(LAST)
    assert_allclose(rs.average_uniqueness(first, last), EVENTS["average_uniqueness"], rtol=1e-6)
    schemes = rs.Sequential(first, last), rs.Sequential(FIRST, LAST)
    assert_array_equal(*(scheme.indices(jax.random.key(1), 3) for scheme in schemes))


def test_bar_sets_the_overlap_of_adjacent_intervals():
    assert_allclose(rs.average_uniqueness(FIRST, LAST, bar=0), 1)
    hourly = rs.average_uniqueness(make_dates(FIRST), make_dates(LAST), bar=np.timedelta64(1, "h"))
    assert_allclose(hourly, [1 - 0.5 / 49, 1 - 0.5 / 25, 1], rtol=1e-6)


@settings(max_examples=6)
@given(st.integers(0, 2**16), st.sampled_from([1, 50]))
def test_uniqueness_matches_the_indicator_matrix(seed, scale):
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 30 * scale, 25)
    last, weights = first + rng.integers(0, 9 * scale, 25), rng.integers(0, 3, 25)
    indicators = make_indicator_matrix(first, last)
    concurrency = weights @ indicators + np.c_[weights == 0]
    expected = (indicators / np.maximum(concurrency, 1)).sum(1) / indicators.sum(1)
    assert_allclose(rs.average_uniqueness(first, last, sample_weight=weights), expected, rtol=1e-5)


def test_uniqueness_is_accurate_for_many_events_and_sets_the_number_of_draws():
    first = np.arange(200_000)
    assert_allclose(rs.average_uniqueness(first, first + 9)[9:-9], 0.1, rtol=1e-6)
    scheme = rs.Sequential(first[:5000], first[:5000] + 9, fraction="uniqueness")
    weights = scheme.weights(jax.random.key(0), 5000)
    assert np.sum(np.asarray(weights)) == 501  # The events cover 5,009 bars, ten each.
    assert np.asarray(scheme.out_of_bag(weights)).sum() > 100


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 5, 2], [1, 4, 3]), {}, "Row 1 ends before it starts: first is 5 and last is 4"),
        (([0, 1], [1, 2, 3]), {}, "first has 2 entries, but last has 3"),
        ((make_dates(FIRST), make_dates([9, "NaT", 9])), {}, r"last\[1\] is missing"),
        (([0, 1], [1, np.inf]), {}, r"last\[1\] is inf"),
        ((make_dates(FIRST), LAST), {}, "first has dtype datetime64"),
        (([], []), {}, "one time per event"),
        ((FIRST, LAST), {"fraction": "all"}, "uniqueness"),
        ((FIRST, LAST), {"fraction": 0}, "positive"),
        ((make_dates(FIRST), make_dates(LAST)), {"bar": 2}, "must be a duration"),
    ],
)
def test_invalid_intervals_raise(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        rs.Sequential(*arguments, **options)
