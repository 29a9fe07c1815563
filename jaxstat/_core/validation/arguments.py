"""Checks of keys, integers, options and types, and the convergence warning."""

import functools
import inspect
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

import numpy as np

from jaxstat._core.tracing import is_concrete, is_key
from jaxstat._core.types import HostOrDeviceArray


class ConvergenceWarning(UserWarning):
    """A result was returned, but it has not converged or is otherwise unreliable."""


def warn_convergence(message: str) -> None:
    """Issue a `ConvergenceWarning` at the first stack frame outside this package."""
    package = str(Path(__file__).parents[2]) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=level)


def check_key(key: object) -> None:
    """Raise `ValueError` unless `key` is a single JAX random key."""
    if not isinstance(key, HostOrDeviceArray) or not (
        key.shape == () if is_key(key) else key.dtype == np.uint32 and key.shape == (2,)
    ):
        raise ValueError("key comes first and must be one random key, such as jax.random.key(0).")


def require_key[Function: Callable](function: Function) -> Function:
    """Check `key` first, so that an omitted key is not reported as another missing argument."""
    key_index = list(inspect.signature(function).parameters).index("key")

    @functools.wraps(function)
    def call(*arguments: object, **options: object) -> object:
        check_key(arguments[key_index] if len(arguments) > key_index else options.get("key"))
        return function(*arguments, **options)

    return cast(Function, call)


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as a concrete integer of at least `minimum`."""
    if not is_concrete(value):
        raise ValueError(f"{name} sets array sizes, so it must be a static argument under jit.")
    number = value.item() if isinstance(value, HostOrDeviceArray) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or number < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(number)


def check_option(name: str, value: object, options: Collection[str]) -> None:
    """Raise `ValueError` unless `value` is in `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def check_type(name: str, value: object, expected: type) -> None:
    """Raise `ValueError` unless `value` is an instance of `expected`."""
    if not isinstance(value, expected):
        raise ValueError(f"{name} must be a {expected.__name__}, not a {type(value).__name__}.")


def check_unbatched(value: object, batch_shape: tuple[int, ...]) -> None:
    """Raise `ValueError` if `value` has a `batch_shape`, as a result of `vmap` does."""
    if batch_shape:
        raise ValueError(
            f"This {type(value).__name__} is a batch of {batch_shape}: call its methods under "
            "jax.vmap, or index it with jax.tree.map."
        )
