import gc
import os
import re
from importlib.util import cache_from_source
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jaxtyping import _import_hook as hook

os.environ["MPLBACKEND"] = "agg"

# The hook that checks annotations assumes two signatures of importlib that Python 3.15 changed.
to_code = hook._JaxtypingLoader.source_to_code
hook._JaxtypingLoader.source_to_code = lambda self, data, path, *_: to_code(self, data, path)
hook.cache_from_source = lambda path, _, **options: cache_from_source(path, **options)

# Annotations are checked at run time in the modules that annotate shapes.
ROOT = Path(__file__).parents[1]
SHAPED_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in ROOT.glob("jaxstat/**/*.py")
    if re.search(r"\b(Float|Int|Bool|UInt32)\[", path.read_text(encoding="utf-8"))
]
hook.install_import_hook(SHAPED_MODULES, "beartype.beartype")

# Most of the tests' time is tracing and compiling.
gc.set_threshold(200_000, 50, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)

# Programs that several files or runs need are compiled once. Subprocesses inherit the settings.
for name, default in {
    "jax_compilation_cache_dir": str(ROOT / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    jax.config.update(name, type(default)(os.environ.setdefault(name.upper(), str(default))))

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_debug_key_reuse", True)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    compilations = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield compilations
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True, scope="module")
def _set_optimization_level(request):
    """Disable LLVM's optimizations, except in a file that has the marker `optimized`.

    Without them a program compiles in about half the time and runs about five times slower.
    """
    is_unoptimized = request.node.get_closest_marker("optimized") is None
    jax.config.update("jax_disable_most_optimizations", is_unoptimized)
    with pytest.MonkeyPatch.context() as patch:  # For subprocesses.
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_unoptimized))
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Clear the caches after each file, since every compiled program retains memory maps."""
    yield
    jax.clear_caches()
    gc.collect()
