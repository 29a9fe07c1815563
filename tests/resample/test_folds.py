import datetime

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection
from sklearn.linear_model import LinearRegression

from jaxstat import resample as rs

NUM_ROWS = 23
GROUPS = np.array(list("abcdeabcaabbaaeeddcbaaa"))


@pytest.mark.parametrize(
    ("folds", "sklearn_folds", "groups"),
    [
        (rs.LeaveOneOut(), model_selection.LeaveOneOut(), None),
        (rs.KFold(4, shuffle=False), model_selection.KFold(4), None),
        (rs.GroupFold(GROUPS), model_selection.LeaveOneGroupOut(), GROUPS),
        (rs.TimeFold(4), model_selection.TimeSeriesSplit(4), None),
        (rs.TimeFold(3, gap=2), model_selection.TimeSeriesSplit(3, gap=2), None),
        (
            rs.PurgedFold(range(NUM_ROWS), range(NUM_ROWS), num_folds=4),
            model_selection.KFold(4),
            None,
        ),
    ],
    ids=repr,
)
def test_folds_match_scikit_learn_and_work_as_its_cv(folds, sklearn_folds, groups):
    x, y = np.random.default_rng(0).normal(size=(2, NUM_ROWS, 1))
    expected = list(sklearn_folds.split(x, groups=groups))
    assert folds.get_n_splits(x) == len(expected)
    traced_weights = jax.jit(lambda folds: folds.weights(NUM_ROWS))(folds)
    for *masks, split_indices in zip(
        *folds.weights(NUM_ROWS), *traced_weights, expected, strict=True
    ):
        for mask, indices in zip(masks, split_indices * 2, strict=True):
            assert_array_equal(mask, np.bincount(indices, minlength=NUM_ROWS))
    scores = [
        model_selection.cross_val_score(
            LinearRegression(), x, y, cv=cv, scoring="neg_mean_squared_error"
        )
        for cv in (folds, expected)
    ]
    assert_allclose(*scores)


def test_kfold_shuffles_and_group_fold_splits_no_group():
    train, test = map(np.asarray, rs.KFold(3).weights(150))
    assert_array_equal(train + test, 1)
    assert_array_equal(test.sum(0), 1)
    assert_array_equal(test.sum(1), 50)
    assert test.reshape(3, 3, 50).sum(2).min() > 5
    assert (rs.KFold(3, seed=1).weights(150)[1] != test).any()
    splits = list(rs.GroupFold(GROUPS, 2).split(GROUPS))
    assert sorted(len(test) for _, test in splits) == [11, 12]
    assert all(not set(GROUPS[train]) & set(GROUPS[test]) for train, test in splits)


@given(st.integers(0, 2**16), st.integers(0, 6))
def test_purging_drops_exactly_the_events_that_overlap_a_test_fold_or_its_embargo(seed, embargo):
    rng = np.random.default_rng(seed)
    first = rng.integers(0, 100, 40)
    last = first + rng.integers(0, 10, 40)
    splits = list(rs.PurgedFold(first, last, num_folds=4, embargo=embargo).split(first))
    assert_array_equal(np.sort(np.concatenate([test for _, test in splits])), np.arange(40))
    assert (np.diff(np.concatenate([np.sort(first[test]) for _, test in splits])) >= 0).all()
    for train, test in splits:
        is_disjoint = (last < first[test].min()) | (first > last[test].max() + embargo)
        assert_array_equal(train, np.flatnonzero(is_disjoint))
    origin, day = np.datetime64("2024-01-01", "ns"), np.timedelta64(1, "D")
    forms = [
        (origin + first * day, origin + last * day, datetime.timedelta(embargo)),
        (first / 10, last / 10, embargo / 10),
    ]
    for starts, ends, duration in forms:
        converted_splits = rs.PurgedFold(starts, ends, num_folds=4, embargo=duration).split(first)
        assert all(
            np.array_equal(a[0], b[0]) for a, b in zip(converted_splits, splits, strict=True)
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rs.KFold(1), "at least 2"),
        (lambda: rs.KFold(5).weights(4), "only 4 rows"),
        (lambda: rs.TimeFold(4).weights(4), "leaves an empty fold"),
        (lambda: rs.GroupFold(GROUPS).weights(5), "groups has 23 entries.* 5 rows"),
        (lambda: rs.GroupFold(GROUPS, 6), "at least 6 distinct values; got 5"),
        (lambda: rs.LeaveOneOut().weights(10**6), "GiB"),
        (lambda: rs.PurgedFold([0, 1, 5], [3, 0, 6], num_folds=2), "Row 1 ends before"),
        (lambda: rs.PurgedFold(range(9), [8] * 9), "Every event overlaps fold 0"),
        (lambda: rs.PurgedFold(range(9), range(9), embargo=0.01), "not a fraction"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
