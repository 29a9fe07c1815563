"""Communication and agreement among the processes that own a mesh's devices."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxstat._core.pytree import compute_digest
from jaxstat._core.tracing import is_eager
from jaxstat._core.user_code.callables import compute_fingerprint

MIN_MESSAGE_BYTES = 256


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """All processes, or this one alone. Every process must call each method at the same point."""

    is_distributed: bool

    @property
    def is_primary(self) -> bool:
        """Whether this process writes files and reports progress."""
        return not self.is_distributed or jax.process_index() == 0

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return the `value` of each process, which must be small and picklable."""
        if not self.is_distributed:
            return [value]
        message = np.frombuffer(pickle.dumps(value), np.uint8)
        with jax.core.eval_context():
            max_length = multihost_utils.process_allgather(np.int32(len(message))).max()
            # Each length compiles a program, so lengths are powers of two.
            padding = max(MIN_MESSAGE_BYTES, 1 << int(max_length).bit_length()) - len(message)
            messages = multihost_utils.process_allgather(np.pad(message, (0, padding)))
        return [pickle.loads(row.tobytes()) for row in messages]

    def check_same(self, description: str, value: object) -> None:
        """Raise `ValueError` unless `value` is equal in all processes."""
        values = self.all_gather_object(value)
        if indices := [index for index, other in enumerate(values) if other != values[0]]:
            raise ValueError(
                f"Every process must give the same {description}, but process {indices[0]} differs "
                'from process 0. Only rows may differ, along a mesh axis named "row".'
            )

    def check_same_function(self, function: Callable, *arguments: object) -> None:
        """Raise `ValueError` unless `function` traces to the same program in all processes."""
        if self.is_distributed and is_eager(function, arguments):
            digest = compute_digest(compute_fingerprint(function, *arguments))
            self.check_same("key, data and functions", digest)

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise an error of one process in all of them, so that none blocks on a collective."""
        try:
            yield
        except (ValueError, OSError) as error:
            self.all_gather_object(str(error))
            raise
        for index, message in enumerate(self.all_gather_object(None)):
            if message is not None:
                raise ValueError(f"In process {index}: {message}")
