"""The CPU thread backend: one compiled program, called concurrently with different arguments.

XLA parallelizes inside each operation, which gains little on operations that fit in the cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from jax import lax
from jax.extend.core import Jaxpr, Primitive, jaxprs_in_params
from jax.stages import Wrapped

from jaxstat._core.execution.memory import get_device_memory
from jaxstat._core.tracing import get_device

CALLBACK_PRIMITIVES = {"ffi_call", "io_callback", "pure_callback", "debug_callback", "debug_print"}
LAPACK_PRIMITIVES = {
    value.name for value in vars(lax.linalg).values() if isinstance(value, Primitive)
}


@functools.cache
def count_cores() -> int:
    """Return the cores that this process may use, under any affinity mask or cgroup quota."""
    import joblib

    return joblib.cpu_count()


@contextlib.contextmanager
def open_thread_pool(
    max_threads: int, function: Wrapped, *example_arguments: object, **static: object
) -> Iterator[Callable]:
    """Compile `function`, and yield a parallel `map` of it over tuples of arguments."""
    # Other threads do not inherit this one's JAX settings, so they must not trace.
    traced = function.trace(*example_arguments, **static)
    program = traced.lower().compile()
    workspace_bytes = program.memory_analysis().temp_size_in_bytes + 1  # type: ignore[union-attr]
    memory_limit = get_device_memory(get_device(example_arguments)) // 4
    num_threads = max(min(max_threads, memory_limit // workspace_bytes), 1)
    pool = ThreadPoolExecutor(num_threads if _is_thread_safe(traced.jaxpr.jaxpr) else 1)
    try:
        yield functools.partial(
            pool.map, lambda arguments: jax.block_until_ready(program(*arguments))
        )
    finally:
        pool.shutdown(cancel_futures=True)


def _is_thread_safe(program: Jaxpr) -> bool:
    """Users' callbacks need not be thread-safe, and batched LAPACK calls can deadlock."""
    for equation in program.eqns:
        name, subprograms = equation.primitive.name, list(jaxprs_in_params(equation.params))
        is_batched_lapack = (
            name in LAPACK_PRIMITIVES and getattr(equation.invars[0].aval, "ndim", 0) > 2
        )
        if name in CALLBACK_PRIMITIVES or is_batched_lapack:
            return False
        if platforms := equation.params.get("branches_platforms"):
            cpu_branch = [names is None or "cpu" in names for names in platforms].index(True)
            subprograms = [subprograms[cpu_branch]]
        if not all(map(_is_thread_safe, subprograms)):
            return False
    return True
