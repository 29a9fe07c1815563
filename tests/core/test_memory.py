"""Memory limits and allocators that differ between machines."""

import dataclasses

import jax
import pytest

from jaxstat._core.execution.memory import (
    FALLBACK_MEMORY_BUDGET,
    get_device_memory,
    get_host_limit,
    resolve_memory_budget,
)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "4096"}),
        ("3:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_memory_limit_is_that_of_the_cgroup(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert get_host_limit(tmp_path) > 2**20
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_host_limit(tmp_path) == 4096


def test_a_gpu_may_report_no_memory_statistics():
    @dataclasses.dataclass(frozen=True)
    class Gpu:
        platform: str = "gpu"

        def memory_stats(self):
            return None

    assert resolve_memory_budget(None, Gpu()) == FALLBACK_MEMORY_BUDGET
    assert get_device_memory(Gpu()) == get_device_memory(jax.devices("cpu")[0])
