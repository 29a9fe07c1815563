"""The reader of format 1, which named types and fields as the Python source then did.

Each subpackage maps those names to its schema in `_migrate_v1.MIGRATIONS`.
"""

import dataclasses
import importlib
from collections.abc import Callable, Mapping

from jaxstat._core.execution import Executor, make_executor
from jaxstat._core.serialization.decoder import Decoder
from jaxstat._core.serialization.schema import SUBPACKAGES, Fields, get_record_type

RENAMED_NODE_KEYS = {"held": "static", "was": "qualified_name", "on": "location"}
# The default memory budget of a CPU in format 1.
DEFAULT_CPU_BUDGET = 2**25


@dataclasses.dataclass(frozen=True)
class Migration:
    """How a class or function of format 1 becomes the record type `tag`."""

    tag: str
    renamed: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The new name of each field that has one, or None if the field is dropped."""
    convert: Callable[[dict], Fields] | None = None
    """Applied to the renamed fields, whose values have been migrated already."""

    def apply(self, fields: Fields) -> object:
        renamed = ((self.renamed.get(name, name), value) for name, value in fields.items())
        fields = {name: value for name, value in renamed if name is not None}
        fields = fields if self.convert is None else self.convert(fields)
        return get_record_type(self.tag).construct(fields)


def migrate_budget(budget: int) -> Executor:
    """Return the executor for a stored budget. A CPU's default would leave a GPU mostly idle."""
    return make_executor(memory_budget=None if budget == DEFAULT_CPU_BUDGET else budget)


MIGRATIONS = {
    "_core.Extended": Migration("core.double_word"),
    "_core.Fields": Migration("core.namespace"),
    "_core.Table": Migration("core.table"),
    "_core.Sharded": Migration("core.row_sharded"),
    "_core.Parts": Migration(
        "core.sharded_rows",
        {"held": "shards", "weighted": "is_weighted", "handle": None, "shapes": None, "team": None},
    ),
}


def get_migration(name: str) -> Migration:
    """Return the migration of the format 1 type `subpackage.Name`, or raise `KeyError`."""
    if (subpackage := name.partition(".")[0]) in SUBPACKAGES:
        return importlib.import_module(f"jaxstat.{subpackage}._migrate_v1").MIGRATIONS[name]
    return MIGRATIONS[name]


class Version1Decoder(Decoder):
    def _decode_node(self, tag: str, node: dict, fields: Fields) -> object:
        if node.get("class") == "_core.Team":  # An empty device mesh, which is no longer stored.
            return None
        if tag == "class":
            return get_migration(node[tag]).apply(fields)
        if tag == "ours":
            return get_record_type(get_migration(node[tag]).tag).python_type
        node = {RENAMED_NODE_KEYS.get(key, key): value for key, value in node.items()}
        return super()._decode_node(RENAMED_NODE_KEYS.get(tag, tag), node, fields)
