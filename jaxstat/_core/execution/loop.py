"""`run_loop`: one `while_loop` when traced, and a host loop over compiled chunks when eager.

Chunks allow progress reports, checkpoints and Ctrl-C. They share one program whose bounds are
arguments, so their lengths do not change the result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jaxstat._core.execution.batches import limit_vmap_batch_size
from jaxstat._core.execution.compilation import is_first_call, open_precompiler
from jaxstat._core.execution.executor import Executor
from jaxstat._core.execution.mesh import DeviceMesh
from jaxstat._core.execution.row_source import RowPartition
from jaxstat._core.execution.scheduler import ChunkScheduler
from jaxstat._core.execution.thread_pool import open_thread_pool
from jaxstat._core.pytree import replace
from jaxstat._core.tracing import is_eager

# With fewer rows per thread, allocating the workspace costs more than the thread saves.
MIN_ROWS_PER_THREAD = 400_000
UNLIMITED_STRIDES = 2**31 - 1


class Loop[State]:
    """An iteration that runs on the device. A subclass is a pytree."""

    @property
    def stride(self) -> int:
        """The number of steps that one call of `step` takes."""
        return 1

    @property
    def total_steps(self) -> int | None:
        """The number of steps, if it is known in advance."""
        return None

    @property
    def is_long_running(self) -> bool:
        """Whether an eager call may take long enough to need chunks."""
        return True

    @property
    def max_vmap_batch_size(self) -> int | None:
        """A limit on the loops that run together under `vmap`. It excludes differentiation."""
        return None

    def prepare(self, state: State) -> PyTree:
        """Return loop invariants for `step`, which XLA would not hoist out of the loop."""
        return None

    def step(self, state: State, invariants: PyTree) -> State:
        raise NotImplementedError

    def is_finished(self, state: State) -> Array:
        raise NotImplementedError


class RowLoop[State](Loop[State]):
    """A loop whose single step is a `reduce_rows` over a `RowPartition` in it, then an update.

    On many rows, an eager call divides that reduction among the CPU's threads.
    """

    def accumulate(self, state: State) -> PyTree:
        """Return the sums over the rows that one step needs."""
        raise NotImplementedError

    def update(self, state: State, partial_sums: list[PyTree]) -> State:
        """Complete one step, given the result of `accumulate` on each subset of the rows."""
        raise NotImplementedError


class Chunk[State](NamedTuple):
    state: State
    num_steps: int
    is_finished: bool | Array


class HostLoop[State]:
    """An iteration that calls compiled programs itself, and may do host work between them."""

    unit_name: str = "steps"
    stride: int = 1
    total_steps: int | None = None
    completed_steps: int = 0
    """The number of steps before the first chunk."""
    is_compiled: ClassVar[bool] = False
    """Whether the first chunk compiles nothing, so that it can be timed."""

    def run_chunk(self, state: State, num_strides: int) -> Chunk[State]:
        """Take about `num_strides * stride` steps."""
        raise NotImplementedError

    def finish_chunk(self, state: State) -> State:
        """Do host work, such as saving a checkpoint, that is not part of a chunk's duration."""
        return state


def run_loop[State](loop: Loop[State] | HostLoop[State], state: State, executor: Executor) -> State:
    """Advance `state` until `loop` is finished. A `HostLoop` must be eager and unfinished."""
    if isinstance(loop, HostLoop):
        return _run_chunks(loop, state, executor.mesh)
    if not is_eager(loop, state):
        if (batch_size := loop.max_vmap_batch_size) is None:
            return _run_traced(loop, state)
        return limit_vmap_batch_size(_run_traced, batch_size)(loop, state)
    mesh = executor.mesh
    if isinstance(loop, RowLoop) and (num_threads := _count_row_threads(loop, executor)) > 1:
        return _run_on_threads(loop, state, num_threads, mesh)
    if not loop.is_long_running:
        return executor.run(_run_strides, state, loop, UNLIMITED_STRIDES)[0]
    return mesh.fetch(_run_chunks(_DeviceChunks(mesh.replicate(loop), mesh), state, mesh))


def is_host_driven(loop: Loop, executor: Executor, *inputs: object) -> bool:
    """Whether `run_loop` would use chunks or threads, which an enclosing `jit` would prevent."""
    if not is_eager(loop, inputs):
        return False
    has_threads = isinstance(loop, RowLoop) and _count_row_threads(loop, executor) > 1
    return has_threads or loop.is_long_running


def precompile_loop[State](precompile: Callable, loop: Loop[State], state: State) -> None:
    """Submit the program of an eager `run_loop` on one device to `open_precompiler`."""
    precompile(_run_strides, state, loop, UNLIMITED_STRIDES)


def _run_traced[State](loop: Loop[State], state: State) -> State:
    invariants = loop.prepare(state)
    return lax.while_loop(
        lambda state: ~loop.is_finished(state), lambda state: loop.step(state, invariants), state
    )


def _count_row_threads(loop: RowLoop, executor: Executor) -> int:
    """Return the number of threads among which an eager `run_loop` divides the rows of `loop`."""
    nodes = jax.tree.leaves(loop, _is_partition)
    num_rows = max((node.num_rows for node in nodes if _is_partition(node)), default=0)
    max_threads = num_rows // MIN_ROWS_PER_THREAD
    return min(max_threads, executor.count_threads(loop)) if max_threads > 1 else 1


def _run_chunks[State](loop: HostLoop[State], state: State, mesh: DeviceMesh) -> State:
    with ChunkScheduler(loop.unit_name, loop.total_steps, mesh, loop.completed_steps) as scheduler:
        if loop.is_compiled:
            scheduler.restart_timer()
        while True:
            chunk = loop.run_chunk(state, scheduler.chunk_length)
            scheduler.record_chunk(chunk.num_steps, chunk.state, loop.stride)
            state = loop.finish_chunk(chunk.state)
            if chunk.is_finished:
                return state
            scheduler.restart_timer()


class _DeviceChunks[State](HostLoop[State]):
    def __init__(self, loop: Loop[State], mesh: DeviceMesh) -> None:
        self.loop, self.mesh = loop, mesh
        self.stride, self.total_steps = loop.stride, loop.total_steps

    def run_chunk(self, state: State, num_strides: int) -> Chunk[State]:
        state, is_finished = self.mesh.run(_run_strides, state, self.loop, num_strides)
        return Chunk(state, num_strides * self.stride, is_finished)


@jax.jit
def _run_strides[State](state: State, loop: Loop[State], max_strides: Array) -> tuple[State, Array]:
    invariants = loop.prepare(state)

    def should_continue(carry: tuple[State, Array]) -> Array:
        state, num_strides = carry
        return ~loop.is_finished(state) & (num_strides < max_strides)

    def run_stride(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, num_strides = carry
        return loop.step(state, invariants), num_strides + 1

    state, _ = lax.while_loop(should_continue, run_stride, (state, 0))  # type: ignore[arg-type]
    return state, loop.is_finished(state)


@dataclasses.dataclass
class _ThreadedChunks[State](HostLoop[State]):
    """Each chunk is one stride, since the host joins the threads after every step."""

    loop: RowLoop[State]
    thread_indices: np.ndarray
    map_on_threads: Callable
    total_steps: int | None

    def run_chunk(self, state: State, num_strides: int) -> Chunk[State]:
        for _ in range(self.loop.stride):
            arguments = [(self.loop, state, index) for index in self.thread_indices]
            state, is_finished = _update(self.loop, state, list(self.map_on_threads(arguments)))
        return Chunk(state, self.loop.stride, is_finished)


def _run_on_threads[State](
    loop: RowLoop[State], state: State, num_threads: int, mesh: DeviceMesh
) -> State:
    # Other threads would convert Python scalars without this thread's `enable_x64`.
    loop, indices = jax.device_put(loop), np.arange(num_threads, dtype=np.int32)
    example = loop, state, indices[0]
    if is_first_call(example, num_threads):
        with open_precompiler() as precompile:
            sums = precompile(_accumulate, *example, num_threads=num_threads)
            precompile(_update, loop, state, [sums] * num_threads)
    with open_thread_pool(num_threads, _accumulate, *example, num_threads=num_threads) as map_:
        return _run_chunks(_ThreadedChunks(loop, indices, map_, loop.total_steps), state, mesh)


def _is_partition(node: object) -> bool:
    return isinstance(node, RowPartition)


@functools.partial(jax.jit, static_argnames="num_threads")
def _accumulate[State](
    loop: RowLoop[State], state: State, thread_index: Array, num_threads: int
) -> PyTree:
    def restrict(node: object) -> object:
        if not _is_partition(node):
            return node
        return replace(node, first_block=thread_index, block_stride=num_threads)

    return jax.tree.map(restrict, loop, is_leaf=_is_partition).accumulate(state)


@jax.jit
def _update[State](
    loop: RowLoop[State], state: State, partial_sums: list[PyTree]
) -> tuple[State, Array]:
    state = loop.update(state, partial_sums)
    return state, loop.is_finished(state)
