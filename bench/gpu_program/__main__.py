"""Compile the program of a public call for an H100, and print its counts. No GPU is needed."""

import argparse
import inspect
import logging
import sys
from pathlib import Path

# `make gpu-programs` installs the CUDA plugin there, and JAX looks for it when it is imported.
sys.path.append(str(Path(sys.prefix) / "gpu-compiler"))

import jax

from bench.gpu_program import mixture, other_models
from bench.gpu_program.compiler import compile_lowered, lower_for_h100
from bench.gpu_program.hlo import format_program, parse_program
from bench.gpu_program.limits import check_limits

CASES = {
    "em": mixture.capture_em,
    "fit": mixture.capture_fit,
    "sweeps": mixture.capture_sweeps,
    "gibbs": mixture.capture_gibbs,
    "trees": other_models.capture_trees,
    "bootstrap": other_models.capture_bootstrap,
    "bootstrap-median": other_models.capture_bootstrap_median,
    "spline": other_models.capture_spline,
    "spline-solver": other_models.capture_spline_solver,
    "spline-gibbs": other_models.capture_spline_gibbs,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu_program", description=__doc__)
    commands = parser.add_subparsers(dest="case", required=True)
    commands.add_parser("check", help="Compare the hot loops with their limits.")
    for name, capture in CASES.items():
        command = commands.add_parser(name, help=inspect.getdoc(capture).splitlines()[0])
        for size in inspect.signature(capture).parameters.values():
            optional = {} if size.default is size.empty else {"nargs": "?", "default": size.default}
            command.add_argument(size.name, type=int, **optional)
        command.add_argument("--hlo", type=Path, help="write the optimized HLO to this file")
        command.add_argument("--kernels", type=int, default=3, help="kernels listed per region")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    # The CUDA plugin logs an error when it finds no GPU, which its compiler does not need.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    jax.config.update("jax_platforms", "cpu")
    if options.case == "check":
        return 0 if check_limits() else 1
    capture = CASES[options.case]
    sizes = [getattr(options, name) for name in inspect.signature(capture).parameters]
    text = compile_lowered(lower_for_h100(capture(*sizes)))
    if options.hlo:
        options.hlo.write_text(text, encoding="utf-8")
    print(format_program(parse_program(text), options.kernels))
    return 0


if __name__ == "__main__":
    sys.exit(main())
