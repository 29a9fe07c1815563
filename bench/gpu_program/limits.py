"""Upper limits on the cost of one step of each hot loop on an H100."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from bench.gpu_program import mixture, other_models
from bench.gpu_program.compiler import Program, compile_lowered, lower_for_h100
from bench.gpu_program.hlo import find_step_loops, parse_program


@dataclasses.dataclass(frozen=True)
class Limit:
    """A case and its limits. No step may make the host wait."""

    capture: Callable[..., Program]
    sizes: tuple[int, ...]
    max_megabytes: float
    max_kernels: int
    has_exact_repeat: bool = False
    """Whether a second loop repeats the chunks that fail. Only its host waits are limited."""


LIMITS = [
    Limit(mixture.capture_sweeps, (10**4, 1, 4, 1024), 30, 18),
    Limit(mixture.capture_sweeps, (10**4, 8, 8, 1024), 900, 60),
    Limit(mixture.capture_gibbs, (272, 2, 2, 4096), 44, 20),
    Limit(mixture.capture_em, (10**7, 2, 4), 700, 24),
    Limit(mixture.capture_em, (10**6, 16, 16), 1550, 50, has_exact_repeat=True),
    Limit(mixture.capture_em, (2 * 10**5, 64, 32), 3700, 50, has_exact_repeat=True),
    Limit(other_models.capture_spline_gibbs, (1000, 1, 1024), 10, 35),
]


def check_limits() -> bool:
    """Print each case's counts, and return whether all are within their limits."""
    passed = []
    # Tracing patches JAX and so stays on this thread, while XLA compiles on another.
    with ThreadPoolExecutor(1) as pool:
        compilations = [
            pool.submit(compile_lowered, lower_for_h100(limit.capture(*limit.sizes)))
            for limit in LIMITS
        ]
        for limit, compilation in zip(LIMITS, compilations, strict=True):
            steps = [loop.count() for loop in find_step_loops(parse_program(compilation.result()))]
            passed.append(
                len(steps) == 1 + limit.has_exact_repeat
                and steps[0].num_bytes <= 1e6 * limit.max_megabytes
                and steps[0].num_kernels <= limit.max_kernels
                and not any(step.num_host_syncs for step in steps)
            )
            name = limit.capture.__name__.removeprefix("capture_")
            print(
                f"{'ok' if passed[-1] else 'FAILED'}: {name} {limit.sizes}: "
                f"{'; repeated exactly: '.join(map(str, steps)) or 'no step loop'} "
                f"(limits: {limit.max_megabytes:,} MB, {limit.max_kernels} kernels)",
                flush=True,
            )
    return all(passed)
