"""The `shard_map` backend.

Every device runs the same program on replicated inputs. Devices differ only in the items and rows
that they process, so a result equals that of one device up to the order of summation.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jaxstat._core.execution.multiprocess import ProcessGroup
from jaxstat._core.pytree import compute_digest, pytree, tree_index
from jaxstat._core.tracing import get_device, is_concrete, is_key
from jaxstat._core.types import HostOrDeviceArray

ITEM_AXIS, ROW_AXIS = "jaxstat_item", "jaxstat_row"
# The names by which a user's mesh marks an axis that shards rows.
ROW_AXIS_NAMES = "row", "rows", "data"


@pytree
class RowSharded:
    """Arrays whose first axis is sharded along `ROW_AXIS`."""

    value: PyTree


def _is_row_sharded(node: object) -> bool:
    return isinstance(node, RowSharded)


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    """A mesh with the axes `ROW_AXIS` and `ITEM_AXIS`; or no mesh, for a single device."""

    mesh: Mesh | None = None

    @property
    def num_item_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[ITEM_AXIS]

    @property
    def num_row_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.shape[ROW_AXIS]

    @property
    def processes(self) -> ProcessGroup:
        return ProcessGroup(self.mesh is not None and self.mesh.is_multi_process)

    def get_device(self, *inputs: object) -> jax.Device:
        """Return one of the devices on which a call with `inputs` runs."""
        return get_device(*inputs) if self.mesh is None else self.mesh.local_devices[0]

    def __getstate__(self) -> dict[str, None]:
        return {"mesh": None}  # Devices cannot be pickled.

    def run[Result](
        self, function: Callable[..., Result], *arguments: object, **static: object
    ) -> Result:
        """Call the jitted `function` on every device. Its result stays replicated."""
        if self.mesh is None:
            return function(*arguments, **static)
        self._check_same_call(arguments, static)
        with self._use_abstract_mesh():
            return _run(self.mesh, function, tuple(static.items()), *self.replicate(arguments))

    def run_donating[Result](
        self, function: Callable[..., Result], *arguments: object, **static: object
    ) -> Result:
        """Compile and `run` the plain `function`, and donate the buffers of its first argument."""
        if self.mesh is not None:
            self._check_same_call(arguments, static)
            arguments = self.replicate(arguments)
        with self._use_abstract_mesh():
            return _run_donating(self.mesh, function, tuple(static.items()), *arguments)

    def precompile_donating(
        self, precompile: Callable, function: Callable, *arguments: object, **static: object
    ) -> PyTree:
        """Submit the single-device program of `run_donating`, and return its result's shapes."""
        return precompile(_run_donating, None, function, tuple(static.items()), *arguments)

    def _check_same_call(self, arguments: tuple, static: dict[str, object]) -> None:
        """Processes that ran different programs would deadlock."""
        if self.processes.is_distributed:
            leaves, structure = jax.tree.flatten(arguments)
            shapes = [getattr(leaf, "shape", leaf) for leaf in leaves]
            text_without_addresses = re.sub("0x[0-9a-f]+", "", f"{structure}{static}")
            self.processes.check_same("options", (shapes, text_without_addresses))

    def _use_abstract_mesh(self) -> contextlib.AbstractContextManager:
        if self.mesh is None:
            return contextlib.nullcontext()
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def replicate[Tree](self, tree: Tree) -> Tree:
        """Copy the concrete arrays of `tree` to every device, unless they are on the mesh."""
        if self.mesh is None:
            return tree
        sharding = NamedSharding(self.mesh, PartitionSpec())
        leaves, structure = jax.tree.flatten(tree, _is_row_sharded)
        local_arrays = {
            index: leaf
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, HostOrDeviceArray)
            and is_concrete(leaf)
            and getattr(getattr(leaf, "sharding", None), "mesh", None) != self.mesh
        }
        if local_arrays and self.processes.is_distributed:
            self.processes.check_same("key, data and options", compute_digest(local_arrays))
        for index, array in local_arrays.items():
            leaves[index] = _apply_to_raw_array(functools.partial(_copy_to, sharding), array)
        return jax.tree.unflatten(structure, leaves)

    def fetch[Tree](self, tree: Tree) -> Tree:
        """Return replicated results as uncommitted arrays of this process."""
        if self.mesh is None:
            return tree

        def fetch_leaf(leaf: object) -> object:
            if not isinstance(leaf, jax.Array) or not is_concrete(leaf) or not leaf.committed:
                return leaf
            return _apply_to_raw_array(lambda array: jax.device_put(np.asarray(array)), leaf)

        return jax.tree.map(fetch_leaf, tree, is_leaf=_is_row_sharded)

    def get_local_items[Tree](self, items: Tree, axis: int = 0) -> Tree:
        """Inside `run`: return this device's shard of `items`, padded with the last item."""
        if self.num_item_shards == 1:
            return items
        num_items = jax.tree.leaves(items)[0].shape[axis]
        shard_size = -(-num_items // self.num_item_shards)
        indices = lax.axis_index(ITEM_AXIS) * shard_size + jnp.arange(shard_size)
        return tree_index(items, (*[slice(None)] * axis, jnp.minimum(indices, num_items - 1)))

    def all_gather_items[Tree](self, items: Tree, num_items: int, axis: int = 0) -> Tree:
        """Inside `run`: invert `get_local_items`."""
        if self.num_item_shards == 1:
            return items

        def gather_leaf(leaf: Array) -> Array:
            padded = lax.all_gather(leaf, ITEM_AXIS, axis=axis, tiled=True)
            return lax.slice_in_dim(padded, 0, num_items, axis=axis)

        return jax.tree.map(gather_leaf, items)


SINGLE_DEVICE = DeviceMesh()


def make_device_mesh(mesh: object, *, items: bool = True, rows: bool = False) -> DeviceMesh:
    """Reshape a user's `mesh` into a row axis and an item axis.

    Without `items` all axes shard rows. With `rows`, those in `ROW_AXIS_NAMES` do.
    """
    if mesh is None:
        return SINGLE_DEVICE
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise ValueError(
            'mesh must be a jax.sharding.Mesh, such as jax.make_mesh((8,), ("chain",)), not '
            f"{mesh!r:.80}."
        )
    row_names = ROW_AXIS_NAMES if rows else ()
    row_axes = [axis for axis, name in enumerate(mesh.axis_names) if name in row_names or not items]
    devices = np.moveaxis(mesh.devices, row_axes, range(len(row_axes)))
    devices = devices.reshape(int(np.prod(devices.shape[: len(row_axes)])), -1)
    process_indices = {device.process_index for device in devices.flat}
    if process_indices not in ({jax.process_index()}, set(range(jax.process_count()))):
        raise ValueError("mesh must contain devices of every process, or of this process alone.")
    order = np.argsort([device.process_index for device in devices[:, 0]], kind="stable")
    return DeviceMesh(Mesh(devices[order], (ROW_AXIS, ITEM_AXIS), (AxisType.Auto,) * 2))


def _apply_to_raw_array(function: Callable[..., Array], array: HostOrDeviceArray) -> Array:
    """Apply `function` to `array`, or to its integer data if it contains typed keys."""
    if not is_key(array):
        return function(array)
    key_data = function(jax.random.key_data(array))
    return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(array))


def _copy_to(sharding: NamedSharding, array: HostOrDeviceArray) -> Array:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    values = np.asarray(array)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def _call_on_mesh(
    mesh: Mesh | None, function: Callable, static: tuple, *arguments: object
) -> PyTree:
    program = functools.partial(function, **dict(static))
    if mesh is None:
        return program(*arguments)
    specs = jax.tree.map(
        lambda node: PartitionSpec(ROW_AXIS) if _is_row_sharded(node) else PartitionSpec(),
        arguments,
        is_leaf=_is_row_sharded,
    )
    return jax.shard_map(
        program, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False
    )(*arguments)


_run = jax.jit(_call_on_mesh, static_argnums=(0, 1, 2))
_run_donating = jax.jit(_call_on_mesh, static_argnums=(0, 1, 2), donate_argnums=3)
