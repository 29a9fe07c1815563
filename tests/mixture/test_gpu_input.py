"""The input checks that run on a GPU, executed on the CPU and compared with the host's."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bench.gpu_program.compiler import simulate_gpu
from jaxstat._core.numerics import double_word
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.pytree import compute_digest
from jaxstat._core.tracing import is_eager
from jaxstat.mixture._data import validation
from jaxstat.mixture._data.column_statistics import build_dataset
from jaxstat.mixture._data.validation import validate_input

NUM_ROWS, NUM_COMPONENTS = 200, 3
ROWS = 1e6 + np.random.default_rng(0).normal(size=(NUM_ROWS, 3))
WEIGHTS = np.arange(NUM_ROWS) % 4.0
LABELS = np.arange(NUM_ROWS) % (NUM_COMPONENTS + 1) - 1


@contextlib.contextmanager
def use_gpu_path():
    with simulate_gpu(), mock.patch.object(double_word, "MAX_HOST_VALUES", 0):
        yield


def set_values(array, index, value):
    modified = array.copy()
    modified[index] = value
    return modified


def validate_and_check(x, **options):
    validated = validate_input(x, num_components=NUM_COMPONENTS, **options)
    validated.check_integer_weights()
    validated.check_observed_columns()
    validated.check_distinct_rows(NUM_COMPONENTS)
    return validated


def test_valid_input_matches_the_host_without_a_host_scan():
    incomplete = set_values(ROWS, np.s_[5:9, 1:], np.nan)
    with_empty_rows = set_values(ROWS, np.s_[:8], np.nan)
    cases = [
        (ROWS, {}),
        (np.asfortranarray(ROWS), {}),
        (ROWS[:, 0].astype(np.float32), {}),
        (set_values(ROWS, 0, np.inf), {"sample_weight": WEIGHTS}),
        (set_values(ROWS, 0, np.nan), {"sample_weight": WEIGHTS, "missing": False}),
        (incomplete, {}),
        (with_empty_rows, {}),
        (with_empty_rows, {"sample_weight": WEIGHTS + 1, "labels": LABELS}),
        (
            jnp.asarray(with_empty_rows),
            {"sample_weight": jnp.asarray(WEIGHTS + 1), "labels": jnp.asarray(LABELS)},
        ),
    ]
    host_scans = dict.fromkeys(("validate_rows", "check_values", "_fetch_rows"), None)
    for x, options in cases:
        expected = validate_and_check(x, **options)
        with use_gpu_path(), mock.patch.multiple(validation, **host_scans):
            actual = validate_and_check(x, **options)
        assert actual.max_missing_per_row == expected.max_missing_per_row
        digests = [
            compute_digest((validated.rows, validated.weights, validated.labels))
            for validated in (actual, expected)
        ]
        assert digests[0] == digests[1]
        arrays = actual.get_device_arrays()
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))
        jax.tree.map(assert_array_equal, arrays, jax.device_put(expected.get_device_arrays()))


def test_invalid_input_raises_the_same_message_as_on_the_host():
    cases = [
        (set_values(ROWS, (7, 1), np.inf), {}),
        (set_values(ROWS, (7, 1), -1e38), {}),
        (set_values(ROWS, (7, 1), np.nan), {"missing": False}),
        (set_values(ROWS, np.s_[:, 2], np.nan), {}),
        (set_values(ROWS, np.s_[1:, 2], np.nan), {"sample_weight": WEIGHTS}),
        (np.tile(set_values(ROWS[:2], (0, 0), np.nan), (NUM_ROWS // 2, 1)), {}),
        (ROWS, {"sample_weight": set_values(0 * WEIGHTS, np.s_[:2], 1)}),
        (ROWS, {"sample_weight": set_values(WEIGHTS, 3, -1)}),
        (ROWS, {"sample_weight": set_values(WEIGHTS, 3, np.nan)}),
        (ROWS, {"sample_weight": set_values(WEIGHTS, 3, 1 + 1e-12)}),
        (ROWS, {"sample_weight": 0 * WEIGHTS}),
        (ROWS, {"sample_weight": 1e20 * WEIGHTS}),
        (ROWS, {"sample_weight": WEIGHTS[1:]}),
        (ROWS, {"labels": set_values(LABELS, 3, NUM_COMPONENTS)}),
        (ROWS, {"labels": set_values(LABELS, 3, -2)}),
        (ROWS, {"labels": set_values(LABELS, 3, 2**32)}),
        (ROWS, {"labels": set_values(1.0 * LABELS, 3, 0.5)}),
        (ROWS, {"labels": LABELS[1:]}),
        (ROWS[None], {}),
        (jnp.asarray(set_values(ROWS, (7, 1), np.inf)), {}),
    ]
    for x, options in cases:
        with pytest.raises(ValueError, match=r"\w") as expected:
            validate_and_check(x, **options)
        with use_gpu_path(), pytest.raises(ValueError, match=r"\w") as actual:
            validate_and_check(x, **options)
        assert str(actual.value) == str(expected.value)


def test_distinct_rows_outside_the_compared_sample_are_counted():
    rows = set_values(np.zeros((2000, 1), np.float32), np.s_[-2:, 0], [1, 2])
    with use_gpu_path():
        assert validate_input(jnp.asarray(rows)).count_distinct_rows(5) == 3


def test_rows_are_transferred_once():
    with use_gpu_path(), mock.patch.object(jax, "device_put", wraps=jax.device_put) as device_put:
        dataset = build_dataset(validate_input(ROWS))
    transferred = jax.tree.leaves([call.args[0] for call in device_put.call_args_list])
    assert sum(array.nbytes for array in transferred if array.size >= NUM_ROWS) == ROWS.nbytes
    assert np.abs(dataset.rows.to_numpy().T - ROWS).max() <= 2.0**-48 * ROWS.max()


def test_float64_is_split_on_the_device_as_in_numpy():
    for values in ROWS, ROWS.T:
        with use_gpu_path(), mock.patch.object(DoubleWord, "split_on_host", None):
            double_word_value = DoubleWord.split(values)
        high = values.astype(np.float32)
        assert_array_equal(double_word_value.high, high, strict=True)
        assert_array_equal(double_word_value.low, (values - high).astype(np.float32), strict=True)


def test_concrete_device_rows_are_checked_under_jit():
    rows = jnp.asarray(set_values(ROWS, (7, 1), np.nan))
    with use_gpu_path():
        assert jax.jit(lambda: validate_input(rows).max_missing_per_row)() == 1
        assert (
            jax.jit(lambda weights: validate_input(rows, weights).max_missing_per_row)(WEIGHTS) == 1
        )


def test_is_eager_is_false_only_where_constants_are_traced():
    results = []

    def record(value):
        results.append(is_eager())
        return value

    for transform in (lambda function: function), jax.vmap, jax.jit:
        transform(record)(np.ones(2))
    assert results == [True, True, False]
