"""A checkpoint directory, whose entries Orbax writes atomically.

- `run` contains the constants that the run derived from its inputs.
- `draws_N` is segment N of the draws, written once.
- `step_N` is the remainder of the state after N steps. It replaces the previous one only when it is
  complete.

Each entry also has the checksum of the run's inputs, and a checksum of its own.
"""

import dataclasses
import functools
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import PyTree

from jaxstat._core.execution import Executor
from jaxstat._core.pytree import compute_digest
from jaxstat._core.serialization.archive import pack_value, unpack_value, validate_local_path
from jaxstat._core.serialization.decoder import DeserializationError
from jaxstat._core.tracing import get_float_dtype, is_eager
from jaxstat._core.types import HostOrDeviceArray
from jaxstat.mcmc._online_moments import OnlineSummary

if TYPE_CHECKING:
    from orbax.checkpoint import Checkpointer

ENTRY_PATTERN = re.compile(
    r"(?P<name>run|draws_\d+|step_(?P<step>\d+))(?P<temporary>\.orbax-checkpoint-tmp.*)?"
)
# Saves are at least this far apart, and take at most about this fraction of the run's time.
MIN_SAVE_INTERVAL_SECONDS, MAX_SAVE_TIME_FRACTION = 2.0, 0.02
ERROR_HINT = "It was not modified: remove it, or pass another directory as checkpoint."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The state of a run. Pytrees are lists of leaves, since users' types cannot be saved."""

    chain_states: list[HostOrDeviceArray]
    open_segment: list[HostOrDeviceArray] | None
    segments: list[list[HostOrDeviceArray]]
    summary: OnlineSummary | None
    segment_length: int
    num_warmup: int | None
    thin: int | None
    """With `num_warmup`, the values after any extensions. `None` means the run's initial ones."""


class Checkpoint:
    """Opening a checkpoint reads and verifies it, and writes nothing."""

    def __init__(
        self,
        path: str | os.PathLike,
        inputs: PyTree,
        executor: Executor,
        local_rows: PyTree = None,
        is_reproduced: Callable[[int, Snapshot], bool] | None = None,
    ) -> None:
        """Open the directory `path`, which need not exist.

        Args:
            inputs: the values that determine the draws. Only their leaves, in order, are compared.
            local_rows: further inputs, which differ between processes.
            is_reproduced: for `inputs` with a jaxpr, which changes with jaxstat's source code. It
                decides whether a step and snapshot saved by another version belong to this run.
        """
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a directory, not {path!r}.")
        if not is_eager(inputs, local_rows):
            raise ValueError("checkpoint writes files, so it cannot be used under jit or vmap.")
        self.path = validate_local_path("checkpoint", path).resolve()
        self.is_initialized, self.step = False, -1
        self.snapshot: Snapshot | None = None
        """The saved state at `step`, until `pop_snapshot`."""
        self._processes, self._checkpointer = executor.processes, _make_checkpointer()
        jax_settings = str(get_float_dtype()), jax.threefry_partitionable.value
        row_checksums = self._processes.all_gather_object(compute_digest(local_rows))
        self._identity = compute_digest((inputs, jax_settings, row_checksums))
        self._constants: PyTree = None
        self._segment_indices = range(0)
        self._can_replay, self._needs_replay = is_reproduced is not None, False

        with self._processes.propagate_errors():
            self._load_entries()
        description = "checkpoint directory, on a shared file system"
        self._processes.check_same(description, (self.is_initialized, self.step))
        snapshot = self.snapshot if self._needs_replay else None
        if snapshot and is_reproduced and not is_reproduced(self.step, snapshot):
            raise self._make_mismatch_error()
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def initialize(self, constants: PyTree) -> PyTree:
        """Save the `constants` of a new run, and return those with which the run first started."""
        if not self.is_initialized:
            with self._processes.propagate_errors():
                if self._processes.is_primary:
                    self.path.mkdir(parents=True, exist_ok=True)
                    self._write_entry("run", constants)
            self.is_initialized, self._constants = True, constants
        return self._constants

    def pop_snapshot(self) -> Snapshot | None:
        """Return the snapshot that was loaded, and release its memory."""
        snapshot, self.snapshot = self.snapshot, None
        return snapshot

    def discard_segments(self) -> None:
        """Exclude the saved segments from later snapshots, because they have become warm-up."""
        self._segment_indices = range(self._segment_indices.stop, self._segment_indices.stop)

    def is_due(self) -> bool:
        return self._processes.all_gather_object(time.monotonic() > self._next_save_time)[0]

    def save(self, step: int, snapshot: Snapshot) -> None:
        """Write the new segments of `snapshot`, and replace the previous step's entry."""
        self.initialize(None)
        start_time, first_index = time.monotonic(), self._segment_indices.start
        indices = range(first_index, first_index + len(snapshot.segments))
        with self._processes.propagate_errors():
            if self._processes.is_primary:
                for index in indices[len(self._segment_indices) :]:
                    self._write_entry(f"draws_{index}", snapshot.segments[index - first_index])
                self._write_entry(f"step_{step}", _encode_snapshot(snapshot, indices))
                self._remove_entries(
                    lambda entry: bool(entry["temporary"]) or int(entry["step"] or step) != step
                )
        self.step, self._segment_indices = step, indices
        interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
        self._next_save_time = time.monotonic() + max(interval, MIN_SAVE_INTERVAL_SECONDS)

    def _list_entries(self) -> list[re.Match]:
        return [entry for name in os.listdir(self.path) if (entry := ENTRY_PATTERN.fullmatch(name))]

    def _remove_entries(self, is_stale: Callable[[re.Match], bool]) -> None:
        for entry in filter(is_stale, self._list_entries()):
            shutil.rmtree(self.path / entry.string)

    def _load_entries(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise ValueError(f"checkpoint must be a directory, but {self.path} is a file.")
        entries = [entry for entry in self._list_entries() if not entry["temporary"]]
        if not entries:
            names = [name for name in os.listdir(self.path) if not name.startswith(".")]
            if not all(map(ENTRY_PATTERN.fullmatch, names)):
                raise ValueError(
                    f"{self.path} contains other files: pass a new directory as checkpoint."
                )
            return
        self.is_initialized, self._constants = True, self._read_entry("run")
        self.step = max(int(entry["step"] or -1) for entry in entries)
        if self.step >= 0:
            fields = self._read_entry(f"step_{self.step}")
            fields = fields if isinstance(fields, dict) else _migrate_format_1(*fields)
            self._segment_indices = range(fields["first_segment"], fields["end_segment"])
            segments = [self._read_entry(f"draws_{index}") for index in self._segment_indices]
            self.snapshot = _decode_snapshot(fields, segments)

    def _write_entry(self, name: str, value: PyTree) -> None:
        arrays = pack_value(value)
        arrays["identity"] = _encode_text(self._identity)
        arrays["library"] = _encode_text(_compute_source_checksum())
        arrays["checksum"] = _encode_text(compute_digest((name, arrays)))
        # A run that was killed may have left this entry, without a step that refers to it.
        self._remove_entries(lambda entry: entry["name"] == name)
        self._checkpointer.save(self.path / name, arrays)

    def _read_entry(self, name: str) -> PyTree:
        try:
            arrays = jax.tree.map(np.asarray, self._checkpointer.restore(self.path / name))
            if _decode_text(arrays.pop("checksum")) != compute_digest((name, arrays)):
                raise OSError("Checksum mismatch.")
        except Exception as error:
            raise ValueError(
                f"The entry {name} of the checkpoint {self.path} is corrupt. {ERROR_HINT}"
            ) from error
        if _decode_text(arrays["identity"]) != self._identity:
            source_checksum = _decode_text(arrays["library"]) if "library" in arrays else None
            if not self._can_replay or source_checksum == _compute_source_checksum():
                raise self._make_mismatch_error()
            self._needs_replay = True
        try:
            return unpack_value(arrays, {})
        except DeserializationError as error:
            raise ValueError(f"The checkpoint {self.path} cannot be opened. {error}") from None

    def _make_mismatch_error(self) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} belongs to a run with another key, other data or other "
            f"settings. {ERROR_HINT}"
        )


def _encode_snapshot(snapshot: Snapshot, segment_indices: range) -> dict[str, PyTree]:
    """Return the contents of a step entry, whose keys are part of the format."""
    summary = snapshot.summary
    return {
        "chain_states": snapshot.chain_states,
        "open_segment": snapshot.open_segment,
        "first_segment": segment_indices.start,
        "end_segment": segment_indices.stop,
        "segment_length": snapshot.segment_length,
        "reference": None if summary is None else summary.reference,
        "online_moments": None if summary is None else summary.moments,
        "num_warmup": snapshot.num_warmup,
        "thin": snapshot.thin,
    }


def _decode_snapshot(fields: dict[str, PyTree], segments: list[PyTree]) -> Snapshot:
    moments = fields["online_moments"]
    return Snapshot(
        chain_states=fields["chain_states"],
        open_segment=fields["open_segment"],
        segments=segments,
        summary=None if moments is None else OnlineSummary(fields["reference"], moments),
        segment_length=fields["segment_length"],
        num_warmup=fields["num_warmup"],
        thin=fields["thin"],
    )


def _migrate_format_1(num_segments: int, state: tuple) -> dict[str, PyTree]:
    """Name the positional contents of a step entry of format 1."""
    chain_states, open_segment, summary, segment_length = state
    reference, online_moments = summary or (None, None)
    return {
        "chain_states": chain_states,
        "open_segment": open_segment,
        "first_segment": 0,
        "end_segment": num_segments,
        "segment_length": segment_length,
        "reference": reference,
        "online_moments": online_moments,
        "num_warmup": None,
        "thin": None,
    }


@functools.cache
def _compute_source_checksum() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return compute_digest([path.read_bytes() for path in paths])


def _encode_text(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _decode_text(array: np.ndarray) -> str:
    return array.tobytes().decode()


def _make_checkpointer() -> "Checkpointer":
    try:
        import orbax.checkpoint as ocp
    except ImportError as error:
        raise ImportError("checkpoint needs Orbax: pip install orbax-checkpoint.") from error
    # One process writes and each reads independently, so Orbax must not synchronize them.
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    # Writing OCDBT treats the path as a glob pattern, and loses the data if it contains brackets.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
