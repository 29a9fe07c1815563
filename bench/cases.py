"""The groups of benchmarks, with their problem sizes and implementations."""

from collections.abc import Callable, Iterable
from functools import partial

from bench import (
    api,
    averaging,
    bagging,
    cold_start,
    device_comparison,
    em,
    gibbs,
    mixture_workflows,
    resample,
    scalability,
    spline,
)
from bench.results import UnitCost
from bench.runner import Case, Implementation
from bench.timing import ADAPTER, JIT, MESH

MIXTURE_TITLE = "N = {:,}, D = {}, K = {}"

type Groups = dict[str, list[Case]]


def _make_cases(
    title_format: str,
    implementations: dict[str, Implementation],
    sizes: Iterable[tuple[int | str, ...]] = ((),),
    tolerance: float = 0,
    compute_unit_cost: Callable[..., UnitCost | None] = lambda *_: None,
) -> list[Case]:
    """Return a case for each of `sizes`, which are the arguments of every implementation."""
    return [
        Case(
            title_format.format(*arguments),
            arguments,
            implementations,
            tolerance,
            unit_cost=compute_unit_cost(*arguments),
        )
        for arguments in sizes
    ]


def _compute_pass_cost(num_rows: int, dim: int, num_components: int, covariance: str) -> UnitCost:
    """Count two matrix products with the features [1, x, xxᵀ], and one read of the rows."""
    num_features = (dim + 1) * (dim + 2) // 2 if covariance == "full" else 2 * dim + 1
    return UnitCost(flops=4 * num_components * num_features * num_rows, bytes=4 * dim * num_rows)


def _compute_row_update_cost(
    num_rows: int, dim: int, num_components: int, num_chains: int, num_sweeps: int
) -> UnitCost:
    """Count one row in one chain's sweep. The chains share the read."""
    cost = _compute_pass_cost(1, dim, num_components, "full")
    return UnitCost(flops=cost["flops"], bytes=cost["bytes"] / num_chains)


def _make_em_groups(is_cpu: bool) -> Groups:
    scale = 1 if is_cpu else 10
    return {
        "first-fit": _make_cases(
            "`fit`",
            {"jaxstat": cold_start.measure_fit, "gmmx": cold_start.measure_gmmx},
            tolerance=0.01,
        ),
        "em": _make_cases(
            MIXTURE_TITLE + ", {}",
            {
                "jaxstat": em.measure_jaxstat,
                JIT: partial(em.measure_jaxstat, use_jit=True),
                "gmmx": em.measure_gmmx,
            }
            | ({"scikit-learn": em.measure_sklearn} if is_cpu else {}),
            [
                *((num_rows, 2, 4, "full") for num_rows in sorted({10**6, 10**6 * scale})),
                (10**5 * scale, 16, 16, "full"),
                (20_000 * scale, 64, 32, "full"),
                (3001, 5, 3, "full"),
                (300_007 * scale, 1, 2, "full"),
                (10_007 * scale, 128, 3, "full"),
                (30_011 * scale, 3, 256, "full"),
                *((50_021 * scale, 23, 7, name) for name in averaging.COVARIANCE_TYPES),
            ],
            tolerance=0.01,
            compute_unit_cost=_compute_pass_cost,
        ),
        # Clusters hundreds of standard deviations apart require the centered kernel.
        "separated-clusters": _make_cases(
            MIXTURE_TITLE + ", {}",
            {
                "jaxstat": partial(em.measure_jaxstat, separation=100),
                "gmmx": partial(em.measure_gmmx, separation=100),
            },
            [(300_007, 2, 4, "full"), (50_021, 16, 7, "full")],
            tolerance=0.01,
        ),
        "fit": _make_cases(
            MIXTURE_TITLE,
            {
                "jaxstat": em.measure_jaxstat_fit,
                JIT: partial(em.measure_jaxstat_fit, use_jit=True),
                ADAPTER: em.measure_adapter_fit,
                "scikit-learn": em.measure_sklearn_fit,
            },
            [(777, 3, 3), (200_003, 6, 7)],
            tolerance=1e-3,
        ),
    }


def _make_gibbs_groups(is_cpu: bool) -> Groups:
    num_chains, num_chains_small_data = (32, 32) if is_cpu else (1024, 4096)
    sweeps_title = MIXTURE_TITLE + ", {} chains of {} sweeps"
    return {
        "first-gibbs": _make_cases(
            "`gibbs` and its summary",
            {"jaxstat": cold_start.measure_gibbs, "NUTS": cold_start.measure_nuts},
            tolerance=0.01,
        ),
        "sweeps": _make_cases(
            sweeps_title,
            {
                "jaxstat": gibbs.measure_jaxstat_sweeps,
                "textbook": gibbs.measure_textbook_sweeps,
                "bayesm on each core": gibbs.measure_bayesm_sweeps,
            },
            [
                (10**4, 1, 4, num_chains, 400),
                (10**4, 8, 8, num_chains, 200),
                (82, 1, 3, max(256, num_chains_small_data), 2000),
                (271, 2, 2, num_chains_small_data, 2000),
                (3001, 3, 5, 1, 2000),
                (5003, 37, 3, 32, 50),
                (5003, 19, 67, 32, 50),
            ],
            tolerance=0.1,
            compute_unit_cost=_compute_row_update_cost,
        ),
        "ess": _make_cases(
            "N = {:,}, K = {}, {} chains",
            {"jaxstat": gibbs.measure_jaxstat_ess, "NUTS": gibbs.measure_nuts_ess}
            | ({MESH: partial(gibbs.measure_jaxstat_ess, use_mesh=True)} if is_cpu else {}),
            [(82, 3, 32), (10**4, 4, 32)] if is_cpu else [(10**4, 4, 256)],
            tolerance=0.1,
        ),
        "memory": _make_cases(
            sweeps_title, {"jaxstat": gibbs.measure_jaxstat_sweeps}, [(10**6, 2, 4, 256, 4)]
        ),
        "spline-ess": _make_cases(
            "N = {:,}, {} chains",
            {
                "jaxstat": spline.measure_jaxstat_ess,
                "NUTS, plain model": spline.measure_plain_nuts_ess,
                "NUTS, numpyro_model": spline.measure_nuts_ess,
            },
            [(133, num_chains_small_data), (10**4, min(num_chains, 256))],
            tolerance=0.1,
        ),
    }


def _make_spline_groups() -> Groups:
    title = "N = {:,}, {} columns of {} functions"
    implementations = {
        "jaxstat": spline.measure_jaxstat,
        JIT: partial(spline.measure_jaxstat, use_jit=True),
        ADAPTER: spline.measure_adapter,
        "bam": spline.measure_bam,
    }
    return {
        "spline-fit": _make_cases(
            title,
            implementations | {"pyGAM, no search": spline.measure_pygam},
            [(10**6, 1, 40), (5003, 1, 25)],
            tolerance=0.02,
            compute_unit_cost=lambda num_rows, *_: UnitCost(flops=0, bytes=16 * num_rows),
        ),
        "additive": _make_cases(
            title, implementations, [(10**6, 5, 20), (20_011, 5, 20)], tolerance=0.05
        ),
        "many-splines": _make_cases(
            "{:,} curves of {} rows",
            {"jaxstat": spline.measure_jaxstat_batch, "pyGAM": spline.measure_pygam_batch},
            [(10**4, 100)],
            tolerance=0.02,
        ),
    }


def _make_resample_groups() -> Groups:
    title = "{}, N = {:,}, {:,} resamples, {}"
    sizes = (100, 9999, "percentile"), (10**4, 9999, "bca"), (10**6, 200, "percentile")
    return {
        "bootstrap": _make_cases(
            title,
            {
                "jaxstat": resample.measure_jaxstat,
                JIT: partial(resample.measure_jaxstat, use_jit=True),
                "SciPy": resample.measure_scipy,
            },
            [(statistic, *size) for statistic in resample.STATISTICS for size in sizes],
            tolerance=1.0,
        ),
        "bootstrap-memory": _make_cases(
            title,
            {"jaxstat": resample.measure_jaxstat},
            [("mean", 10**6, 2000, "bca"), ("median", 10**6, 2000, "bca")],
        ),
        "sequential": _make_cases(
            f"{{:,}} events of {resample.EVENT_LENGTH} bars",
            {
                "jaxstat": resample.measure_jaxstat_sequential,
                "NumPy, incremental": resample.measure_numpy_sequential,
            },
            [(8000,), (80_000,), (800_000,)],
            tolerance=0.03,
        ),
    }


def _make_bagging_groups(is_cpu: bool) -> Groups:
    title = "{}, {}, N = {:,}, D = {}, B = {}"
    implementations = {"jaxstat": bagging.measure_jaxstat, "scikit-learn": bagging.measure_sklearn}
    shapes = [(2003, 9), (20_011, 19)] + ([] if is_cpu else [(10**5, 20)])

    def make_sizes(learners: list[str], shapes: list[tuple[int, int]]) -> list[tuple]:
        return [
            (learner, phase, *shape, 100)
            for learner in learners
            for shape in shapes
            for phase in ("fit", "predict")
        ]

    return {
        "trees": _make_cases(
            title,
            implementations,
            [
                *make_sizes(["trees", "forest classifier"], shapes),
                ("unbalanced trees", "fit", 5003, 7, 100),
            ],
            tolerance=0.05,
        ),
        "bags": _make_cases(
            title,
            implementations,
            make_sizes(["linear", "splines", "logistic"], shapes),
            tolerance=0.05,
        ),
        "bag-interfaces": _make_cases(
            title,
            implementations
            | {
                JIT: partial(bagging.measure_jaxstat, use_jit=True),
                ADAPTER: bagging.measure_adapter,
            },
            make_sizes(["trees", "logistic"], [(5003, 7)]),
            tolerance=0.05,
        ),
        "trees-memory": _make_cases(
            title, {"jaxstat": bagging.measure_jaxstat}, [("trees", "fit", 10**5, 20, 200)]
        ),
    }


def _make_averaging_groups() -> Groups:
    return {
        "stack": _make_cases(
            "N = {:,}, D = {}",
            {
                "jaxstat": averaging.measure_jaxstat_stack,
                ADAPTER: averaging.measure_adapter_stack,
                "scikit-learn": averaging.measure_sklearn_stack,
            },
            [(2000, 1), (2000, 4)],
            tolerance=0.1,
        ),
        "subsets": _make_cases(
            "N = {:,}, {} columns",
            {
                "jaxstat": averaging.measure_jaxstat_subsets,
                "NumPy": averaging.measure_numpy_subsets,
            },
            [(500, 20), (97, 13)],
            tolerance=1e-6,
        ),
        "select": _make_cases(
            "N = {:,}, D = {}",
            {
                "jaxstat": averaging.measure_jaxstat_select,
                "scikit-learn": averaging.measure_sklearn_select,
            },
            [(10**5, 2), (10**5, 8)],
            tolerance=2.0,
        ),
    }


def _make_workflow_groups() -> Groups:
    workflows = mixture_workflows
    return {
        "missing": _make_cases(
            MIXTURE_TITLE,
            {
                "complete": workflows.measure_em,
                "10% missing": partial(workflows.measure_em, missing_fraction=0.1),
            },
            [(10**5, 8, 4)],
            tolerance=0.05,
        ),
        "gradient": _make_cases(
            MIXTURE_TITLE,
            {"fit": workflows.measure_value, "its gradient": workflows.measure_gradient},
            [(1000, 2, 3), (10**5, 8, 4)],
            tolerance=1e-3,
        ),
        "many-fits": _make_cases(
            "{:,} data sets of {} rows",
            {
                "jaxstat": workflows.measure_jaxstat_batch,
                "scikit-learn": workflows.measure_sklearn_batch,
            },
            [(10**4, 200)],
            tolerance=0.01,
        ),
        "end-to-end": _make_cases(
            MIXTURE_TITLE, {"jaxstat": workflows.measure_end_to_end}, [(10**6, 10, 4)]
        ),
    }


def _make_scalability_groups() -> Groups:
    devices = {
        "jaxstat": device_comparison.measure_jaxstat,
        "float64": device_comparison.compute_float64_output,
    }
    return {
        "scaling": _make_cases(
            "{}",
            {
                "1x": partial(scalability.measure_scaling, factor=1),
                "10x": partial(scalability.measure_scaling, factor=10),
            },
            [(name,) for name in scalability.SCALING_TASKS],
        ),
        "memory-mapped": _make_cases(
            "{}, N = {:,}, D = 2",
            {
                "memory-mapped": partial(scalability.measure_large_input, is_in_memory=False),
                "in memory": partial(scalability.measure_large_input, is_in_memory=True),
            },
            [(name, 10**8) for name in ("em", "fit", "spline.fit")],
            tolerance=1e-3,
        ),
        "chains-memory": _make_cases(
            "the galaxies, K = 3, {:,} chains of 400 sweeps",
            {
                "thinned": partial(scalability.measure_many_chains, num_draws=10, thin=10),
                "running moments": partial(
                    scalability.measure_many_chains, num_draws=100, num_stored=1
                ),
            },
            [(10**5,)],
            tolerance=0.002,
        ),
        "progress-overhead": _make_cases(
            "N = 10,000, K = 4, 32 chains of 4,500 sweeps",
            {
                "one chunk": partial(scalability.measure_progress, has_chunks=False),
                "progress bar": scalability.measure_progress,
                "bar and checkpoints": partial(scalability.measure_progress, has_checkpoint=True),
            },
        ),
        "chunks": _make_cases(
            "1,000 chunks of one step", {"progress bar": scalability.measure_chunk_overhead}
        ),
        "import": _make_cases("after jax", {"jaxstat": scalability.measure_import}),
        "devices": [
            Case(f"{name}: {size:,}", (name, size), devices, task.tolerance)
            for name, task in device_comparison.TASKS.items()
            for size in task.sizes
        ],
    }


def make_groups(is_cpu: bool) -> Groups:
    """Return every group by name. Some problems are larger on a GPU."""
    return (
        _make_em_groups(is_cpu)
        | _make_gibbs_groups(is_cpu)
        | _make_spline_groups()
        | _make_resample_groups()
        | _make_bagging_groups(is_cpu)
        | _make_averaging_groups()
        | _make_workflow_groups()
        | _make_scalability_groups()
        | {f"{name}-api": api.make_cases(name) for name in api.MODULE_NAMES}
    )
