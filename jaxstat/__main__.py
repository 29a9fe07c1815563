"""The demo: Old Faithful through EM, many-chain Gibbs and a check against NumPyro."""

import sys
import time
from collections.abc import Callable

import jax
from matplotlib.figure import Figure

from jaxstat import datasets, mixture, plot

FIGURE_PATH = "faithful.png"
DURATION_LABEL = "eruption duration, minutes"


def _run_step[Result](title: str, call: Callable[[], Result]) -> Result:
    print(f"\n{title}", end="", flush=True)
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    print(f" ({time.perf_counter() - start:.1f} s including compilation)\n{result}")
    return result


def main() -> int:
    """Run the demo. Return 1 if a fit does not converge or the cross-check fails."""
    device, x = jax.devices()[0], datasets.faithful()
    print(f"jaxstat on {device.platform} ({device.device_kind}), with JAX {jax.__version__}")
    print(f"Old Faithful: {len(x)} eruptions; duration and waiting time, in minutes")
    fit_key, gibbs_key, check_key = jax.random.split(jax.random.key(0), 3)

    fit = _run_step("EM from many starts", lambda: mixture.fit(fit_key, x, 2))
    posterior = _run_step("Gibbs sampling", lambda: mixture.gibbs(gibbs_key, x, 2))
    report = _run_step(
        "Cross-check with NUTS", lambda: mixture.cross_check(check_key, x, posterior)
    )
    _run_step("Posterior summary", posterior.summary)
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot.ellipses(posterior, x, ax=left).set(xlabel=DURATION_LABEL, ylabel="waiting time, minutes")
    plot.density(posterior, x, ax=right).set(xlabel=DURATION_LABEL)
    figure.savefig(FIGURE_PATH)
    print(f"\nThe figure is in {FIGURE_PATH}")
    return 0 if fit.converged and posterior.converged and report.agrees else 1


if __name__ == "__main__":
    sys.exit(main())
