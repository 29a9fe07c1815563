"""The files of every format version give the outputs that were recorded when they were saved."""

import datetime

import jax
import pytest
from numpy.testing import assert_allclose

import jaxstat as js
from jaxstat._core.serialization.schema import FORMAT_VERSION
from tests.serialization import reference_values, supplementary_values
from tests.serialization.supplementary_values import DATA_DIRECTORY, SHORT_RUN, kernel
from tests.support import ignore_convergence_warnings, load_reference

VERSIONS = range(1, FORMAT_VERSION + 1)


def load_values(module, name):
    return js.load(DATA_DIRECTORY / f"{name}.npz", code=module.CODE)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("module", "prefix"),
    [(reference_values, "version"), (supplementary_values, "supplement_version")],
    ids=["main", "supplement"],
)
def test_loaded_values_give_the_recorded_outputs(module, prefix, version):
    expected = load_reference(f"{prefix}_{version}")
    outputs = module.compute_outputs(load_values(module, f"{prefix}_{version}"))
    assert outputs.keys() == expected.keys()
    for name, output in outputs.items():
        assert_allclose(output, expected[name], 1e-4, 1e-5, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS)
def test_loaded_classifiers_keep_their_labels(version):
    values = load_values(reference_values, f"version_{version}")
    assert values["forest"].classes.tolist() == [datetime.date(2020, 1, day) for day in (1, 2)]
    assert values["logistic"].predict(reference_values.X[::9])[0] == "low"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_loaded_run_resumes_with_the_draws_of_an_uninterrupted_one(version):
    run = load_values(reference_values, f"version_{version}")["run"]
    options = SHORT_RUN | {"num_draws": 12}
    with ignore_convergence_warnings():
        expected = js.mcmc.run(jax.random.key(0), kernel, [0.0], data=0.5, **options)
        assert_allclose(run.resume(4).draws, expected.draws, 0, 1e-5)
