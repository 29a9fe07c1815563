"""Concurrent compilation of the programs that a first call needs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.stages import Wrapped
from jaxtyping import PyTree

from jaxstat._core.tracing import is_concrete


def is_first_call(arrays: object, options: Hashable) -> bool:
    """Whether this is the first query with the shapes of `arrays` and with `options`."""
    leaves, structure = jax.tree.flatten(arrays)
    return next(_get_call_counter((structure, *map(jax.typeof, leaves), options))) == 0


@functools.lru_cache(maxsize=1024)
def _get_call_counter(signature: Hashable) -> Iterator[int]:
    return itertools.count()


@contextlib.contextmanager
def open_precompiler() -> Iterator[Callable[..., PyTree]]:
    """Yield `precompile(jitted, *arguments, **static)`, which returns the result's shapes.

    The programs compile in other threads, and are in JAX's cache when the block exits.
    """
    with ThreadPoolExecutor() as pool:

        def precompile(function: Wrapped, *arguments: object, **static: object) -> PyTree:
            if is_concrete(arguments):
                pool.submit(function.lower(*arguments, **static).compile)
            return function.eval_shape(*arguments, **static)  # type: ignore[attr-defined]

        yield precompile
