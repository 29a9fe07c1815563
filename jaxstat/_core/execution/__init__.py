"""The three ways to run an algorithm: map over items, reduce over rows, and run a loop.

Meshes, threads, memory budgets and progress reports are behind these operations. A public function
builds one `Executor` with `make_executor`, and algorithms only pass it on.
"""

from jaxstat._core.execution.executor import Executor, make_executor
from jaxstat._core.execution.host_mapping import map_on_host
from jaxstat._core.execution.loop import Chunk, HostLoop, Loop, RowLoop, run_loop
from jaxstat._core.execution.mapping import derive_item_keys, map_items
from jaxstat._core.execution.row_blocks import map_rows, reduce_rows
from jaxstat._core.execution.row_source import RowPartition, RowSource

__all__ = [
    "Chunk",
    "Executor",
    "HostLoop",
    "Loop",
    "RowLoop",
    "RowPartition",
    "RowSource",
    "derive_item_keys",
    "make_executor",
    "map_items",
    "map_on_host",
    "map_rows",
    "reduce_rows",
    "run_loop",
]
