"""Type aliases for the signatures of the whole library."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import numpy as np


@runtime_checkable
class SupportsArray(Protocol):
    """An object that NumPy converts to an array, such as a pandas or Polars frame or Series."""

    def __array__(self) -> np.ndarray: ...


HostOrDeviceArray = jax.Array | np.ndarray
"""A NumPy array on the host, or a JAX array on a device."""

ArrayLike = jax.Array | np.ndarray | np.generic | int | float | Sequence | SupportsArray
"""A number, an array or a nested sequence of numbers."""

DataLike = ArrayLike
"""Rows of data or labels: an array, a sequence, or a pandas or Polars frame or Series."""
