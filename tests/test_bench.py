"""The benchmarks' coverage, records and report. No time is asserted."""

import inspect
import re
import shutil

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxstat as js
import jaxstat.sklearn
from bench import report
from bench.cases import make_groups
from bench.comparison import has_consistent_outputs
from bench.results import load_results

MACHINE = {
    "device": "test device",
    "num_cores": 2,
    "versions": {},
    "flops_per_second": 1e9,
    "bytes_per_second": 1e9,
}


def make_case(title, unit_cost=None, **warm_seconds):
    record = {"first_seconds": 1.0, "peak_bytes": 2**20, "work_units": 1, "difference": 1e-6}
    return {
        "title": title,
        "tolerance": 1e-3,
        "unit_cost": unit_cost,
        "implementations": {name: record | {"warm_seconds": t} for name, t in warm_seconds.items()},
    }


def make_size_series(*warm_seconds):
    return [
        make_case(f"A task, by rows: {size:,}", jaxstat=seconds, float64=9)
        for size, seconds in zip((10, 100, 1000, 10_000), warm_seconds, strict=True)
    ]


def make_results(**groups_by_platform):
    return {name: {"machine": MACHINE, "groups": g} for name, g in groups_by_platform.items()}


def render_section(marker, **groups_by_platform):
    page = f"<!-- bench: {marker} -->stale<!-- end -->"
    return report.render_page(page, make_results(**groups_by_platform))


def test_every_public_function_and_estimator_is_timed():
    text = "".join(path.read_text(encoding="utf-8") for path in report.ROOT.glob("bench/**/*.py"))
    packages = "conjugate ensemble mcmc mixture random resample spline theory sklearn"
    names = {
        f"js.{package}.{name}"
        for package in packages.split()
        for name in getattr(js, package).__all__
        if package == "sklearn" or inspect.isfunction(getattr(getattr(js, package), name))
    }
    assert names - set(re.findall(r"js\.\w+\.\w+", text)) == set()


def test_docs_show_the_stored_results_of_every_group():
    results = load_results()
    pages = {name: (report.ROOT / name).read_text(encoding="utf-8") for name in report.PAGES}
    assert {name: report.render_page(page, results) for name, page in pages.items()} == pages
    markers = " ".join(re.findall("<!-- bench: (.*?) -->", pages[report.APPENDIX])).split()
    assert set(make_groups(is_cpu=True)) == set(make_groups(is_cpu=False)) <= set(markers)


def test_stored_results_name_existing_cases_and_implementations():
    groups = make_groups(is_cpu=True)
    for group, records in load_results()["cpu"]["groups"].items():
        cases = {case.title: case for case in groups[group]}
        for record in records:
            assert set(record["implementations"]) <= set(cases[record["title"]].implementations)


def test_speedup_is_over_the_fastest_baseline_for_equal_work():
    unit_cost = {"flops": 1e8, "bytes": 2.5e8}
    case = make_case("small", unit_cost, jaxstat=0.5, adapter=0.1, slow=4, sampled=1)
    case["implementations"]["sampled"]["work_units"] = 0.5
    case["implementations"]["absent"] = "skipped: needs R"
    row = "| small | 1 | 0.5 | 1 | 0.1 | sampled | 1 | 2 | 1 | **4.0×** | slow 8.0× | 20% | 50% |"
    assert row in render_section("em", cpu={"em": [case]})


def test_call_that_ran_once_has_no_warm_time():
    case = make_case("once", jaxstat=None, baseline=None)
    case["implementations"]["baseline"]["first_seconds"] = 3.0
    table = render_section("first-fit", cpu={"first-fit": [case]})
    assert "warm" not in table.lower()
    assert "**3.0×**" in table


def test_slower_cases_exclude_short_calls_and_self_comparisons():
    cases = [
        make_case("slower", jaxstat=1, baseline=0.5),
        make_case("faster", jaxstat=1, baseline=2),
        make_case("short", jaxstat=0.01, baseline=0.001),
    ]
    groups = {"em": cases, "missing": [make_case("self", jaxstat=1, other=0.1)]}
    assert re.findall(r"\| CPU \| \w+ \| (\w+)", render_section("slower", cpu=groups)) == ["slower"]


@pytest.mark.parametrize(
    ("gpu_seconds", "expected"), [((0.5, 3, 2, 2), "1,000"), ((0.5, 1, 2, 9), "no size tried")]
)
def test_crossover_is_the_size_from_which_the_gpu_is_always_faster(gpu_seconds, expected):
    cpu, gpu = ({"devices": make_size_series(*times)} for times in ((1, 2, 4, 8), gpu_seconds))
    assert f"| {expected} |" in render_section("devices", cpu=cpu, gpu=gpu)
    assert "| not measured |" in render_section("devices", cpu=cpu)


@pytest.mark.parametrize(("difference", "expected"), [(1e-3, True), (2e-3, False), (None, False)])
def test_output_must_be_finite_and_within_the_tolerance(difference, expected):
    case = make_case("task", jaxstat=1, float64=1)
    case["implementations"]["float64"]["difference"] = difference
    assert has_consistent_outputs(case) is expected


def test_both_platforms_appear_in_the_pages_and_plots(tmp_path):
    (tmp_path / "docs" / "figures").mkdir(parents=True)
    for page in report.PAGES:
        shutil.copy(report.ROOT / page, tmp_path / page)
    groups = {
        "devices": make_size_series(1, 2, 4, 8),
        "many-splines": [make_case("batch", jaxstat=1, baseline=77)],
    }
    report.update_docs(make_results(cpu=groups, gpu=groups), tmp_path)
    assert "| 77× baseline | 77× baseline |" in (tmp_path / "README.md").read_text(encoding="utf-8")
    for name in ("devices", "speedups"):
        assert np.std(plt.imread(tmp_path / "docs" / "figures" / f"bench_{name}.png")) > 0
