"""The schema of saved files: a stable tag and a list of fields for each type that can be saved.

Each subpackage lists its types in `_schema.RECORD_TYPES`. Tags and stored field names are part of
the format, and Python names are not: after renaming a field, map it in `RecordType.attributes`.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping

from jaxstat._core.data.partitioned import ShardedRows
from jaxstat._core.execution import Executor, RowPartition, make_executor
from jaxstat._core.execution.mesh import SINGLE_DEVICE, RowSharded
from jaxstat._core.numerics.double_word import DoubleWord
from jaxstat._core.numerics.float64 import ExactDoubleWord, Float64Bits
from jaxstat._core.pytree import (
    SCHEMA_DEFAULTS,
    InputSchemaMixin,
    PyTreeNamespace,
    construct_unchecked,
)
from jaxstat._core.table import Table
from jaxstat._core.tracing import get_device

FORMAT_VERSION = 2
SUBPACKAGES = "conjugate", "ensemble", "learners", "mcmc", "mixture", "resample", "spline"

type Fields = dict[str, object]


@dataclasses.dataclass(frozen=True)
class RecordType:
    """How the instances of one class are stored. A function has a tag and no fields."""

    tag: str
    """`subpackage.name`."""
    python_type: Callable
    fields: tuple[str, ...] = ()
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The Python attribute of each stored field whose name differs."""
    derived: Mapping[str, Callable[[], object]] = dataclasses.field(default_factory=dict)
    """Attributes that are not stored, such as the platform, and their values on loading."""

    def get_fields(self, instance: object) -> Fields:
        """Return the fields to store."""
        state: Fields = instance.__getstate__() or {}  # type: ignore[assignment]
        fields = {name: state[self.attributes.get(name, name)] for name in self.fields}
        return fields | {name: state[name] for name in self._optional_fields if state.get(name)}

    def construct(self, fields: Fields) -> object:
        """Return the instance with the stored `fields`."""
        if mismatches := (fields.keys() - self._optional_fields) ^ set(self.fields):
            raise KeyError(f"{self.tag} has missing or unknown fields: {sorted(mismatches)}")
        state = {self.attributes.get(name, name): value for name, value in fields.items()}
        state |= {name: get_value() for name, get_value in self.derived.items()}
        return construct_unchecked(self.python_type, **state)  # type: ignore[arg-type]

    @property
    def _optional_fields(self) -> tuple[str, ...]:
        has_input_schema = issubclass(self.python_type, InputSchemaMixin)  # type: ignore[arg-type]
        return tuple(SCHEMA_DEFAULTS) if has_input_schema else ()


class _NamespaceType(RecordType):
    """Any attributes are stored."""

    def get_fields(self, instance: object) -> Fields:
        return vars(instance)

    def construct(self, fields: Fields) -> object:
        return PyTreeNamespace(**fields)


class _ExecutorType(RecordType):
    """Devices are not stored, and a memory budget only if it is below the default."""

    def get_fields(self, instance: object) -> Fields:
        memory_budget = vars(instance)["memory_budget"]
        is_default = memory_budget >= make_executor().memory_budget
        return {"memory_budget": None if is_default else memory_budget}

    def construct(self, fields: Fields) -> object:
        return make_executor(memory_budget=fields["memory_budget"])  # type: ignore[arg-type]


def get_platform() -> str:
    """Return the platform on which a loaded value runs."""
    return get_device().platform


RECORD_TYPES = (
    RecordType("core.double_word", DoubleWord, ("high", "low")),
    RecordType("core.exact_double_word", ExactDoubleWord, ("high", "low", "bits")),
    RecordType("core.float64_bits", Float64Bits, ("upper", "lower", "remainder")),
    RecordType("core.table", Table, ("rows", "columns", "formats")),
    _NamespaceType("core.namespace", PyTreeNamespace),
    _ExecutorType("core.executor", Executor, ("memory_budget",)),
    RecordType("core.row_sharded", RowSharded, ("value",)),
    RecordType(
        "core.sharded_rows",
        ShardedRows,
        ("bounds", "num_rows", "is_weighted", "shards"),
        derived={"mesh": lambda: SINGLE_DEVICE},
    ),
    RecordType(
        "core.row_partition",
        RowPartition,
        ("tables", "metadata", "weights"),
        derived=dict.fromkeys(("start", "index", "first_block"), lambda: None)
        | {"block_stride": lambda: 1},
    ),
)


@functools.cache
def list_record_types(subpackage: str) -> tuple[RecordType, ...]:
    """Return the record types of one subpackage, which is imported only now."""
    if subpackage in SUBPACKAGES:
        return importlib.import_module(f"jaxstat.{subpackage}._schema").RECORD_TYPES
    return RECORD_TYPES if subpackage in ("core", "_core") else ()


def get_record_type(tag: str) -> RecordType:
    """Return the record type with `tag`, or raise `KeyError`."""
    record_types = list_record_types(tag.partition(".")[0])
    return {record_type.tag: record_type for record_type in record_types}[tag]


def find_record_type(python_type: object) -> RecordType | None:
    """Return the record type of a class or function, or None if it is not in the schema."""
    package, subpackage, *_ = f"{getattr(python_type, '__module__', '')}.".split(".")
    record_types = list_record_types(subpackage) if package == "jaxstat" else ()
    return next((entry for entry in record_types if entry.python_type is python_type), None)
