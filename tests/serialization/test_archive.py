"""`save` and `load`."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import os
import pickle
import re
import uuid
import zoneinfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import jaxstat as js
from jaxstat._core.execution import Chunk
from tests.serialization import reference_values
from tests.serialization.supplementary_values import DATA_DIRECTORY, Level, Mean, kernel, run_kernel
from tests.support import fit_learner

VERSION_1 = DATA_DIRECTORY / "version_1.npz"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("saved") / "value"


def save_and_load(path, value, **options):
    js.save(path, value)
    return js.load(path, **options)


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for leaf, other_leaf in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert type(leaf) is type(other_leaf)
        assert getattr(leaf, "dtype", None) == getattr(other_leaf, "dtype", None)
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        assert_array_equal(
            *map(jax.random.key_data if is_key else np.asarray, (leaf, other_leaf)), strict=True
        )


def test_user_code_is_required_by_name_and_never_stored(path):
    with pytest.raises(ValueError, match=r"pass code=\{.*'apply': apply"):
        js.load(VERSION_1)
    with pytest.raises(ValueError, match=r"code has \['aply'\]"):
        js.load(VERSION_1, code=reference_values.CODE | {"aply": print})
    run = js.load(VERSION_1, code={"apply": reference_values.apply})["run"]
    assert run.draws.shape == (2, 8, 1)
    with pytest.raises(ValueError, match=r"code=\{'kernel': kernel\}"):
        save_and_load(path, run).resume(4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    position: jax.Array


def test_user_types_round_trip(path):
    bag = js.ensemble.bag(
        jax.random.key(0), Mean(), reference_values.X, reference_values.Y, num_resamples=3
    )
    loaded = save_and_load(path, bag, code={"Level": Level})
    assert_array_equal(
        loaded.predict_members(reference_values.X), bag.predict_members(reference_values.X)
    )
    pair = collections.namedtuple("Pair", "a b")(1, 2.0)
    assert save_and_load(path, pair).b == 2.0
    assert_identical(
        save_and_load(path, State(jnp.ones(2)), code={"State": State}), State(jnp.ones(2))
    )


def test_a_run_of_named_tuples_resumes_from_a_file(path):
    pair = collections.namedtuple("Pair", "a b")

    def update_pair(key, state, data):
        return pair(jax.random.normal(key), state.a)

    run = js.mcmc.run(jax.random.key(0), update_pair, pair(0.0, 0.0), num_chains=4)
    resumed = save_and_load(path, run, code={"kernel": update_pair}).resume(100)
    assert_array_equal(resumed.draws.b, run.resume(100).draws.b)


def test_a_loaded_value_compiles_nothing_new(path, compilations):
    predictor = fit_learner(js.learners.Linear(), reference_values.X, reference_values.Y)
    expected = predictor.predict(reference_values.X)
    compilations.clear()
    assert_array_equal(save_and_load(path, predictor).predict(reference_values.X), expected)
    assert not compilations


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
LEAVES |= st.datetimes() | st.timedeltas() | st.dates()
LEAVES |= arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
LEAVES |= arrays.arrays("U3", (2, 3)).map(np.asfortranarray) | st.floats(width=32).map(np.float32)


@given(
    st.recursive(LEAVES, lambda s: st.lists(s) | st.tuples(s, s) | st.dictionaries(st.text(), s))
)
def test_any_tree_round_trips(path, value):
    assert_identical(save_and_load(path, value), value)


def test_keys_and_jax_dtypes_round_trip(path):
    value = [jax.random.key(1), jax.random.key(2, impl="rbg"), jax.random.PRNGKey(3)]
    value += [jnp.ones((2, 3), jnp.bfloat16), jnp.zeros((0, 2)), np.array([1, "a", None], object)]
    value += [np.array(1.5), np.datetime64("2020-01-01"), {(2, "full"): jnp.asarray(True)}, 1j]
    assert_identical(save_and_load(path, value), value)
    time = datetime.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    assert repr(save_and_load(path, time)) == repr(time)


def test_float64_is_never_downcast(path):
    with jax.enable_x64():
        value = jnp.asarray(1 + 1e-12)
        assert save_and_load(path, value) == value
    with pytest.raises(ValueError, match="turn on jax_enable_x64"):
        js.load(path)


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    js.save(tmp_path / "value", 0)
    (tmp_path / "value").chmod(0o600)
    js.save(tmp_path / "value", 1)
    assert (tmp_path / "value").stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="labels is a set, which cannot be saved"):
        js.save(tmp_path / "value", {"labels": {1}})
    with pytest.raises(ValueError, match="path comes first"):
        js.save([1], tmp_path / "value")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Bad file"):
        js.save(tmp_path / "value", 2)
    assert (os.listdir(tmp_path), js.load(tmp_path / "value")) == (["value"], 1)


def test_corrupt_and_unrecognized_files_are_rejected(path):
    js.save(path, np.arange(10_000.0))
    valid_bytes = path.read_bytes()
    for content in (
        b"",
        valid_bytes[:-30],
        valid_bytes[:9000] + b"\xff" + valid_bytes[9001:],
        pickle.dumps(1),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged, or was not written by jaxstat"):
            js.load(path)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"version": 3, "value": 1}, "format version 3.*upgrade jaxstat"),
        ({"version": 1, "value": {"class": "collections.Counter", "fields": {}}}, "damaged"),
        ({"version": 1, "value": {"class": "mixture.Fit", "fields": {}}}, "damaged"),
        ({"version": 2, "value": {"record": "os.system", "fields": {}}}, "damaged"),
        ({"version": 2, "value": {"record": "mixture.fit", "fields": {}}}, "damaged"),
    ],
)
def test_only_known_versions_and_classes_are_read(path, document, message):
    with path.open("wb") as file:
        np.savez(file, document=np.frombuffer(json.dumps(document).encode(), np.uint8))
    with pytest.raises(ValueError, match=message):
        js.load(path)


def test_a_url_is_rejected_and_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="checkpoint is the URL 'gs://bucket/run'"):
        js.mcmc.run(jax.random.key(0), kernel, [0.0], data=0.5, checkpoint="gs://bucket/run")
    with pytest.raises(ValueError, match="must be a local path"):
        js.save("s3://bucket/model", 1)
    assert not os.listdir()


def test_the_next_save_removes_the_file_of_a_killed_save(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    for name in "first", "second":
        with monkeypatch.context() as patch:  # A killed process cannot clean up.
            patch.setattr(os, "fsync", interrupt)
            patch.setattr(os, "unlink", lambda path: None)
            with pytest.raises(KeyboardInterrupt):
                js.save(tmp_path / name, 0)
    assert len(os.listdir(tmp_path)) == 2
    js.save(tmp_path / "first", 1)
    assert len(os.listdir(tmp_path)) == 2
    js.save(tmp_path / "second", 2)
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_overlapping_saves_to_one_path_both_succeed(tmp_path, monkeypatch):
    def save_concurrently(descriptor):
        monkeypatch.undo()
        js.save(tmp_path / "value", 2)

    monkeypatch.setattr(os, "fsync", save_concurrently)
    js.save(tmp_path / "value", 1)
    assert (os.listdir(tmp_path), js.load(tmp_path / "value")) == (["value"], 2)


def test_labels_of_every_scalar_type_are_saved(tmp_path):
    color = enum.Enum("Color", "RED GREEN")
    time = pd.Timestamp("2020-10-25 01:30:00.000000001", tz="UTC")
    labels = [time, time.tz_convert("Europe/Paris"), time.tz_localize(None).as_unit("s")]
    labels += [time - time.floor("D"), pd.Period("2020Q1"), pd.Period("2020-03", "M")]
    labels += [*pd.cut([0.1, 2], 2), pd.Interval(time, time, "both"), color.GREEN]
    labels += [decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)]
    js.save(tmp_path / "labels", labels)
    loaded = js.load(tmp_path / "labels", code={"Color": color})
    assert loaded == labels
    assert repr(loaded) == repr(labels)


def test_a_checkpoint_resumes_under_any_directory_name(tmp_path):
    for name in "k=[2, 3]", "a*b?{c}", "50% #1 \N{GREEK SMALL LETTER TAU}":
        directory = tmp_path / name / "run[0]"
        expected = run_kernel(checkpoint=directory).draws
        assert "step_410" in os.listdir(directory)
        assert_array_equal(run_kernel(checkpoint=directory).draws, expected)
        with pytest.raises(ValueError, match="another key"):
            run_kernel(checkpoint=directory, thin=2)


def test_a_saved_file_has_no_python_names_or_execution_settings(path):
    js.save(path, js.load(VERSION_1, code=reference_values.CODE))
    with np.load(path) as archive:
        document = archive["document"].tobytes().decode()
    assert not re.findall(r'"record": "\w+\.[_A-Z]\w*"|"(?:platform|mesh)"', document)
    assert set(re.findall(r'"memory_budget": (\w+)', document)) == {"null"}


def test_an_internal_type_cannot_be_saved(path):
    with pytest.raises(ValueError, match="value is a Chunk, which cannot be saved"):
        js.save(path, Chunk(0, 1, True))
