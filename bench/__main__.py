"""Time the groups on the CPU and on any GPU, store the results, and update the docs from them."""

import argparse
import os
import sys
from collections.abc import Iterator

from bench import report
from bench.cases import make_groups
from bench.comparison import has_consistent_outputs
from bench.results import CaseRecord, Results, is_same_machine, load_results, save_results
from bench.runner import (
    FAILURE_PREFIX,
    Case,
    call_in_new_process,
    describe_machine,
    find_platforms,
    run_cases,
)
from bench.timing import SkipReason


def _parse_arguments() -> argparse.Namespace:
    group_names = list(make_groups(is_cpu=True))
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default all: {', '.join(group_names)}")
    parser.add_argument("--platform", choices=("cpu", "gpu"), help="by default all that JAX finds")
    parser.add_argument(
        "--only", default="", help="run the cases whose title contains this, and store nothing"
    )
    parser.add_argument("--jobs", type=int, default=1, help="implementations that compile at once")
    parser.add_argument("--draw", action="store_true", help="only update the docs from the results")
    options = parser.parse_args()
    if unknown_names := set(options.groups) - set(group_names):
        parser.error(f"unknown groups {sorted(unknown_names)}; choose from {group_names}")
    options.groups = options.groups or group_names
    if options.jobs > 1:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    available = [] if options.draw else find_platforms()
    if available and options.platform not in (None, *available):
        parser.error(f"JAX finds no {options.platform}")
    options.platforms = [name for name in available if options.platform in (None, name)]
    return options


def _collect_records(
    cases: list[Case], outcomes: Iterator[CaseRecord | SkipReason]
) -> tuple[list[CaseRecord], bool]:
    """Print and return the records of `cases`, and whether any implementation failed."""
    records, has_failed = [], False
    for case in cases:
        if isinstance(outcome := next(outcomes), str):
            line = f"  {case.title}: {outcome}"
        else:
            records.append(outcome)
            line = report.format_progress(outcome)
        print(line, flush=True)
        has_failed |= FAILURE_PREFIX in line
    return records, has_failed


def _run_platform(platform: str, results: Results, options: argparse.Namespace) -> bool:
    """Update `results`, and return whether every implementation ran and agreed."""
    machine = call_in_new_process(platform, describe_machine)
    if platform not in results or not is_same_machine(results[platform]["machine"], machine):
        results[platform] = {"machine": machine, "groups": {}}
    print(report.format_machine(platform, machine))
    groups = make_groups(platform == "cpu")
    selected = {
        name: [case for case in groups[name] if options.only in case.title]
        for name in options.groups
    }
    all_cases = [case for cases in selected.values() for case in cases]
    outcomes, is_success = run_cases(platform, all_cases, options.jobs), True
    for name, cases in selected.items():
        print(f"\n{name}")
        records, has_failed = _collect_records(cases, outcomes)
        is_consistent = all(map(has_consistent_outputs, records))
        is_success &= is_consistent and not has_failed
        if not options.only:
            results[platform]["groups"][name] = records if is_consistent else []
            save_results(results)
    return is_success


def main() -> int:
    options, results = _parse_arguments(), load_results()
    successes = [_run_platform(platform, results, options) for platform in options.platforms]
    if not options.only:
        report.update_docs(results)
    return 0 if all(successes) else 1


if __name__ == "__main__":
    sys.exit(main())
