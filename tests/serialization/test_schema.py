"""The schema of saved files, and the structure of the reference files. Nothing here is fitted."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import jaxstat as js
from jaxstat._core.serialization.schema import SUBPACKAGES, list_record_types
from tests.serialization.supplementary_values import DATA_DIRECTORY, Level

RECORD_TYPES = [entry for name in ("core", *SUBPACKAGES) for entry in list_record_types(name)]
DATACLASS_TYPES = [
    entry
    for entry in RECORD_TYPES
    if dataclasses.is_dataclass(entry.python_type) and entry.tag != "core.executor"
]


def test_tags_and_types_are_distinct():
    assert len({entry.tag for entry in RECORD_TYPES}) == len(RECORD_TYPES)
    assert len({entry.python_type for entry in RECORD_TYPES}) == len(RECORD_TYPES)


@pytest.mark.parametrize("entry", DATACLASS_TYPES, ids=lambda entry: entry.tag)
def test_every_dataclass_field_is_stored_or_derived(entry):
    stored = [entry.attributes.get(name, name) for name in entry.fields]
    expected = [field.name for field in dataclasses.fields(entry.python_type)]
    assert sorted([*stored, *entry.derived]) == sorted(expected)


def test_every_public_dataclass_has_a_record_type():
    modules = [getattr(js, name) for name in SUBPACKAGES]
    public = {getattr(module, name) for module in modules for name in module.__all__}
    abstract = {js.resample.Scheme, js.resample.Folds}
    registered = {entry.python_type for entry in RECORD_TYPES}
    assert set(filter(dataclasses.is_dataclass, public)) - abstract <= registered


def make_placeholder_code(path):
    """A class for each name in `load(code=...)`, since nothing is called."""
    with np.load(path) as archive:
        document = archive["document"].tobytes().decode()
    names = re.findall(r'\{"code": "(\w+)"', document)
    return {name: dataclasses.make_dataclass(name, []) for name in names}


@pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("*version_*.npz")), ids=lambda p: p.stem
)
def test_reference_file_loads_and_is_saved_again_in_the_current_format(path, tmp_path):
    code = make_placeholder_code(path)
    code |= {"Level": Level} if "Level" in code else {}
    values = js.load(path, code=code)
    js.save(tmp_path / "copy.npz", values)
    with np.load(tmp_path / "copy.npz") as archive:
        assert json.loads(archive["document"].tobytes())["version"] == 2
    copy = js.load(tmp_path / "copy.npz", code=code)
    assert len(jax.tree.leaves(copy)) == len(jax.tree.leaves(values))
