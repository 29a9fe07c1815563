"""The execution settings of one public call."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
from jax.sharding import Mesh

from jaxstat._core.execution.memory import CPU_MEMORY_BUDGET, resolve_memory_budget
from jaxstat._core.execution.mesh import SINGLE_DEVICE, DeviceMesh, make_device_mesh
from jaxstat._core.execution.multiprocess import ProcessGroup
from jaxstat._core.execution.thread_pool import count_cores


@dataclasses.dataclass(frozen=True)
class Executor:
    """Where a call runs and how much memory it may use. It is a static argument under `jit`."""

    memory_budget: int
    """The bytes of workspace that one batch may use."""
    mesh: DeviceMesh = SINGLE_DEVICE

    @property
    def local(self) -> "Executor":
        """The same memory budget on a single device."""
        return Executor(self.memory_budget)

    @property
    def processes(self) -> ProcessGroup:
        return self.mesh.processes

    def run[Result](
        self, function: Callable[..., Result], *arguments: object, **static: object
    ) -> Result:
        """Call the jitted `function` on every device, and return its result as local arrays."""
        return self.mesh.fetch(self.mesh.run(function, *arguments, **static))

    def replicate[Tree](self, tree: Tree) -> Tree:
        """Copy `tree` to every device once, so that repeated calls of `run` do not."""
        return self.mesh.replicate(tree)

    def get_device(self, *inputs: object) -> jax.Device:
        """Return one of the devices on which a call with `inputs` runs."""
        return self.mesh.get_device(*inputs)

    def get_batch_size(self, item_bytes: int) -> int:
        """Return the number of items with `item_bytes` of workspace that fit in one batch."""
        return max(self.memory_budget // max(item_bytes, 1), 1)

    def divide(self, num_fractions: int) -> "Executor":
        """Return the executor for one of `num_fractions` computations that run in one batch."""
        return Executor(self.memory_budget // num_fractions, self.mesh)

    def count_threads(self, *inputs: object) -> int:
        """Return the host threads that an eager call may use. A mesh or a lower budget allows 1."""
        is_default = self.mesh == SINGLE_DEVICE and self.memory_budget >= CPU_MEMORY_BUDGET
        return count_cores() if is_default and self.get_device(*inputs).platform == "cpu" else 1


def make_executor(
    *inputs: object,
    mesh: Mesh | None = None,
    memory_budget: float | None = None,
    shard: Literal["items", "rows", "both"] = "items",
) -> Executor:
    """Validate a public call's `mesh` and `memory_budget`.

    Args:
        inputs: the call's arrays, which determine its device if there is no mesh.
        shard: what the mesh's devices divide. With "both", an axis named "row" divides the rows.
    """
    device_mesh = make_device_mesh(mesh, items=shard != "rows", rows=shard == "both")
    return Executor(
        resolve_memory_budget(memory_budget, device_mesh.get_device(*inputs)), device_mesh
    )
