"""The number of library frames between a public call and its kernel."""

import traceback
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxstat
from jaxstat import mixture
from jaxstat.mixture._gaussian import kernels

MAX_FRAMES = 12


class KernelReachedError(Exception):
    """Stops the call before it compiles its loop."""


@pytest.mark.parametrize("function", [mixture.fit, mixture.gibbs])
def test_few_frames_lie_between_public_call_and_kernel(function, monkeypatch):
    frames = []

    def record_stack(*arguments):
        for frame in traceback.extract_stack():
            path = Path(frame.filename)
            if path.is_relative_to(Path(jaxstat.__file__).parent) and "_core" not in path.parts:
                frames.append(frame.name)
        raise KernelReachedError

    monkeypatch.setattr(kernels, "run_centered", record_stack)
    x = np.random.default_rng(0).normal(size=(37, 1))
    with pytest.raises(KernelReachedError):
        function(jax.random.key(0), x, 2, prior=mixture.Prior(1, 0, 1, 3, 1))
    assert frames[0] == function.__name__
    assert len(frames[1:]) <= MAX_FRAMES, frames
