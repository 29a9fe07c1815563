"""The number of devices is fixed when JAX starts, so the tests of meshes run in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(1200)
def test_on_eight_devices():
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/scale/on_eight_devices.py"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
