"""Rows that are streamed from a memory-mapped file, against float64 references."""

import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxstat as js
from jaxstat._core.data import partitioned
from jaxstat._core.data.partitioning import RowPartitioner
from jaxstat._core.execution import RowPartition
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.validation import arrays
from tests.scale import cases

MEMORY_BUDGET = 40_000


@pytest.fixture(autouse=True)
def _use_small_row_slices(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_SLICE_VALUES", 1000)


def run_streamed_em(path, x, **options):
    mapped = cases.save_and_memory_map(path, x)
    return js.mixture.em(mapped, cases.make_start(), memory_budget=MEMORY_BUDGET, **options)


def test_em_matches_reference_and_compiles_once(tmp_path, compilations):
    x, options = cases.make_incomplete_clusters()
    for name in ("first.npy", "second.npy"):
        compilations.clear()
        fit = run_streamed_em(tmp_path / name, x, **options)
        cases.assert_em_matches_reference(fit, x, cases.make_start(), **options)
    assert not compilations


def test_keyboard_interrupt_during_a_read_is_propagated(tmp_path, monkeypatch):
    class InterruptedReaders(dict):
        def __getitem__(self, handle):
            raise KeyboardInterrupt

    monkeypatch.setattr(partitioned, "READERS", InterruptedReaders())
    x, options = cases.make_incomplete_clusters()
    with pytest.raises(KeyboardInterrupt):
        run_streamed_em(tmp_path / "x.npy", x, **options)


def test_fit_does_not_copy_an_int16_file_into_memory(tmp_path):
    x = np.round(20 * (cases.make_clusters(600_000) - cases.OFFSET)).astype(np.int16)
    mapped = cases.save_and_memory_map(tmp_path / "x.npy", x)
    fit = js.mixture.fit(cases.key(), mapped, 2, memory_budget=2**20)
    tracemalloc.start()
    js.mixture.fit(cases.key(), mapped, 2, memory_budget=2**20)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < x.nbytes

    distinct_rows, counts = np.unique(x, axis=0, return_counts=True)
    start = js.mixture.GaussianMixture([0.4, 0.6], [[0, 0], [100, 100]], [400 * np.eye(2)] * 2)
    reference = cases.run_reference_em(distinct_rows, start, 10, counts)
    _, means, covariances = reference.parameters
    assert_allclose(fit.model.means, means, 0, 1e-3)
    assert_allclose(fit.model.covariances, covariances, 0, 1e-2)
    assert_allclose(fit.log_likelihood, reference.log_likelihoods[-1], 1e-6)


def test_additive_spline_matches_reference(tmp_path):
    x, y, options = cases.make_additive_data()
    mapped_x = cases.save_and_memory_map(tmp_path / "x.npy", x)
    mapped_y = cases.save_and_memory_map(tmp_path / "y.npy", y)
    fit = js.spline.fit(mapped_x, mapped_y, num_basis=8, memory_budget=MEMORY_BUDGET, **options)
    cases.assert_spline_matches_reference(fit, x, y, **options)


def test_spline_reads_columns_of_one_file_in_float64(tmp_path, x64):
    x, y = cases.make_curve()
    table = cases.save_and_memory_map(tmp_path / "table.npy", np.stack([x, y], 1))
    fit = js.spline.fit(*table.T, memory_budget=MEMORY_BUDGET)
    cases.assert_spline_matches_reference(fit, x, y, atol=1e-8)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (np.s_[8000, 1], np.inf, r"x\[8000, 1\] is inf"),
        (np.s_[:, 1], np.nan, "Column 1 of x is NaN in every row"),
        (np.s_[:], 3.0, "only 1 distinct rows"),
    ],
)
def test_invalid_rows_in_a_file_are_reported(tmp_path, index, value, message):
    x = cases.make_clusters()
    x[index] = value
    with pytest.raises(ValueError, match=message):
        run_streamed_em(tmp_path / "x.npy", x)


@jax.jit
def sample_rows(source):
    return source.sample(
        lambda rows: rows.tables[0].high, lambda rows: rows.weights.astype(int), 50
    )


@given(st.integers(0, 1000), st.floats(0.01, 1))
def test_systematic_sample_is_independent_of_partitioning(seed, used_fraction):
    rng, x = np.random.default_rng(seed), np.arange(1000, dtype=np.float32)[:, None]
    is_used = (rng.random(1000) < used_fraction) & (x[:, 0] >= seed - 200.0)
    weights = rng.integers(1, 5, 1000) * is_used
    weights[-1 - seed % 7] = 1
    partitioner = RowPartitioner(partition_bytes=1)
    source = partitioner.partition_rows((x,), None, weights.astype(float))
    assert len(source.bounds) == 5
    in_memory = RowPartition((DoubleWord.split(x.T),), None, weights)
    assert_array_equal(sample_rows(source), sample_rows(in_memory))
