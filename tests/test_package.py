"""The package as a whole: its import and its data sets."""

import subprocess
import sys

import numpy as np
import pytest
from jaxtyping import TypeCheckError
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import jaxstat as js
from jaxstat._core.data.checksum import compute_checksum


def test_import_loads_no_optional_library_and_changes_no_setting():
    script = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import jaxstat
jaxstat.mixture, jaxstat.mcmc, jaxstat.random, jaxstat.datasets, jaxstat.save
jaxstat.conjugate, jaxstat.spline, jaxstat.resample
jaxstat.ensemble, jaxstat.learners, jaxstat.theory, jaxstat.testing
heavy = {"arviz", "numpyro", "matplotlib", "optax", "orbax", "pandas", "sklearn", "tqdm"}
print(heavy & set(sys.modules))
print(xla_bridge.backends_are_initialized(), before == jax.config.values)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["set()", "False", "True"]


def test_the_data_sets_match_their_sources():
    assert_allclose(js.datasets.iris(), load_iris().data)
    assert (
        js.datasets.iris_species().tolist() == load_iris().target_names[load_iris().target].tolist()
    )
    assert_allclose(js.datasets.faithful().mean(0), [3.487783, 70.897059], rtol=1e-6)
    assert_allclose(np.quantile(js.datasets.galaxies(), [0, 0.5, 1]), [9.172, 20.8335, 34.279])


def test_annotations_are_checked_while_the_tests_run():
    with pytest.raises(TypeCheckError, match="parameter 'weights'"):
        compute_checksum(np.ones((2, 3), np.float32), np.ones(4, np.float32))
