"""The lengths of a host loop's chunks, and its progress bar."""

import sys
import time
from typing import TYPE_CHECKING, Self

import jax
import numpy as np

from jaxstat._core.execution.mesh import DeviceMesh

if TYPE_CHECKING:
    from tqdm import tqdm

TARGET_CHUNK_SECONDS = 0.4
PROGRESS_DELAY_SECONDS = 2.0
# The previous chunk's steps may have been atypically cheap, so the length grows by at most this.
MAX_GROWTH_FACTOR = 32


class ChunkScheduler:
    """Chooses `chunk_length` so that a chunk takes about `TARGET_CHUNK_SECONDS`."""

    def __init__(
        self, unit_name: str, total_steps: int | None, mesh: DeviceMesh, completed_steps: int = 0
    ) -> None:
        self.unit_name, self.processes = unit_name, mesh.processes
        self.total_steps, self.completed_steps = total_steps, completed_steps
        self.chunk_length, self.elapsed_seconds = 1, 0.0
        self.start_time: float | None = None
        self.progress_bar: tqdm | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()

    def record_chunk(self, num_steps: int, result: object, stride: int = 1) -> None:
        """Block until `result` is ready, and set `chunk_length` in units of `stride` steps."""
        jax.block_until_ready(result)
        self.completed_steps += num_steps
        # The first chunk includes compilation, so it is not timed.
        if self.start_time is not None:
            seconds = self.processes.all_gather_object(time.perf_counter() - self.start_time)[0]
            self.elapsed_seconds += seconds
            length = TARGET_CHUNK_SECONDS * num_steps / stride / max(seconds, 1e-6)
            self.chunk_length = int(np.clip(length, 1, MAX_GROWTH_FACTOR * self.chunk_length))
        self._report_progress(num_steps)
        self.restart_timer()

    def restart_timer(self) -> None:
        """Exclude the time since the last chunk from the next chunk's duration."""
        self.start_time = time.perf_counter()

    def _report_progress(self, num_steps: int) -> None:
        is_due = self.elapsed_seconds > PROGRESS_DELAY_SECONDS
        if self.progress_bar is not None:
            self.progress_bar.update(num_steps)
        elif is_due and self.processes.is_primary and _is_interactive():
            from tqdm import tqdm

            self.progress_bar = tqdm(
                total=self.total_steps,
                initial=self.completed_steps,
                unit=f" {self.unit_name}",
                leave=False,
            )


def _is_interactive() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())
