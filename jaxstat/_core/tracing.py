"""Queries about traced and concrete values, their devices and their dtypes."""

import mmap
from types import ModuleType

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxstat._core.types import HostOrDeviceArray

with jax.core.eval_context():
    _UNTRACED_STATE = get_opaque_trace_state()


def get_float_dtype() -> np.dtype:
    """Return the working precision: float32, or float64 under `jax_enable_x64`."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def to_device(values: HostOrDeviceArray) -> jax.Array:
    """Transfer `values` in the working precision, without compiling a conversion."""
    return jax.device_put(values.astype(get_float_dtype()))


def is_concrete(*trees: object) -> bool:
    """Whether no leaf of `trees` is a tracer of `jit`, `vmap` or `grad`."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager(*trees: object) -> bool:
    """Whether results computed from `trees` are concrete. Under `jit` none are."""
    if not is_concrete(trees):
        return False
    # Under an eager `vmap` or `grad` a constant stays concrete, which only an operation shows.
    return get_opaque_trace_state() == _UNTRACED_STATE or is_concrete(jax.device_put(np.int32(0)))


def get_device(*trees: object) -> jax.Device:
    """Return the device on which a call with the inputs `trees` runs."""
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.committed:
            return next(iter(leaf.devices()))
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default


def is_on_host(*trees: object) -> bool:
    """Whether `trees` are concrete and a call with them runs on the CPU."""
    return is_concrete(trees) and get_device(trees).platform == "cpu"


def get_array_namespace(array: object) -> ModuleType:
    """Return `jax.numpy` for a JAX array, and `numpy` otherwise."""
    return jax.numpy if isinstance(array, jax.Array) else np


def is_key(value: object) -> bool:
    """Whether `value` is an array of typed random keys."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_memory_mapped(array: object) -> bool:
    """Whether `array` is a view of a memory-mapped file."""
    if isinstance(array, np.ndarray):
        return is_memory_mapped(array.base)
    return isinstance(array, mmap.mmap)
