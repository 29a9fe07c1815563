"""Memory limits, the default memory budget, and the workspace of a function."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jaxtyping import PyTree

from jaxstat._core.pytree import count_bytes
from jaxstat._core.tracing import get_device
from jaxstat._core.user_code.callables import iterate_equations
from jaxstat._core.validation.arguments import validate_integer

# A CPU is fastest on batches that are not much larger than its caches.
CPU_MEMORY_BUDGET = 2**25
# The budget on an accelerator whose allocator reports no limit.
FALLBACK_MEMORY_BUDGET = 2**30
# A prime batch size, which identifies the arrays of a jaxpr that have a batch axis.
PROBE_BATCH_SIZE = 31
# The workspace is estimated as this multiple of the largest such array.
NUM_LIVE_ARRAYS = 8


class WorkspaceEstimate(NamedTuple):
    item_bytes: int
    """The workspace that each item adds to a batch."""
    result_shapes: PyTree
    """The shapes of one item's result."""


@functools.cache
def get_device_memory(device: jax.Device) -> int:
    """Return the bytes that `device` can allocate: the host's limit, if it reports none."""
    return _get_device_limit(device) or get_host_limit()


@functools.cache
def _get_device_limit(device: jax.Device) -> int | None:
    """Return None for a CPU, and under GPU allocators such as "platform"."""
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def get_host_limit(root: Path = Path("/")) -> int:
    """Return the minimum of the host's memory, this process's cgroup limits and its rlimits."""
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        resources = psutil.RLIMIT_AS, psutil.RLIMIT_RSS
        limits += [psutil.Process().rlimit(resource)[0] for resource in resources]
        limits += _read_cgroup_limits(root)
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """A Slurm job's limit is on an ancestor of its cgroup, and a container's on the root."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        directory = Path(group.lstrip("/"))
        for ancestor in directory, *directory.parents:
            path = root / "sys/fs/cgroup" / controllers / ancestor / file_name
            if path.exists() and (text := path.read_text().strip()).isdigit():
                yield int(text)


def resolve_memory_budget(memory_budget: float | None, device: jax.Device) -> int:
    """Return the default budget of `device`, or `memory_budget` if that is lower."""
    default = CPU_MEMORY_BUDGET
    if device.platform != "cpu":
        default = (_get_device_limit(device) or 0) // 4 or FALLBACK_MEMORY_BUDGET
    if memory_budget is None:
        return default
    if isinstance(memory_budget, float) and memory_budget.is_integer():
        memory_budget = int(memory_budget)
    return min(default, validate_integer("memory_budget", memory_budget))


def check_device_memory(required_bytes: int, description: str, hint: str, *inputs: object) -> None:
    """Raise `ValueError` if `required_bytes` exceed the memory of the device of `inputs`."""
    available_bytes = get_device_memory(get_device(*inputs))
    if required_bytes > available_bytes:
        raise ValueError(
            f"{description} would need {required_bytes / 2**30:,.1f} GiB of memory, but the device "
            f"has {available_bytes / 2**30:,.1f} GiB. {hint}"
        )


def estimate_workspace_bytes(function: Callable, item: PyTree) -> WorkspaceEstimate:
    """Estimate the workspace of `function(item)` under `vmap` from its jaxpr."""
    items = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((PROBE_BATCH_SIZE, *leaf.shape), leaf.dtype), item
    )
    program, results = jax.make_jaxpr(jax.vmap(function), return_shape=True)(items)
    batched_sizes = [
        count_bytes(output.aval)
        for equation in iterate_equations(program.jaxpr)
        for output in equation.outvars
        if isinstance(output.aval, jax.core.ShapedArray)
        and output.aval.size % PROBE_BATCH_SIZE == 0
    ]
    return WorkspaceEstimate(
        NUM_LIVE_ARRAYS * max([PROBE_BATCH_SIZE, *batched_sizes]) // PROBE_BATCH_SIZE,
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), results),
    )
