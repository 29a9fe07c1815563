"""The demo, the examples, and the snippets in the docs with their printed output.

A snippet must print the `text` block below it, or nothing if there is none. Words must match
exactly. A number may differ by one unit in its last decimal place plus `DEFAULT_RTOL`, which allows
for the rounding of other hardware. A block with Monte Carlo error states a wider tolerance in a
comment above it, such as `<!-- tolerance: rtol=0.15 atol=0.03 -->`.

`UPDATE_DOCS=1` makes the tests rewrite the blocks that do not match.
"""

import contextlib
import gc
import os
import re
import runpy
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxstat as js
from jaxstat.__main__ import main
from tests.support import disable_strict_checks

ROOT = Path(__file__).parents[2]
SNIPPET = re.compile(
    r"```python\n(?P<code>.*?)```\n"
    r"(?:\n(?:<!-- tolerance: (?P<tolerance>[^\n]*) -->\n)?```text\n(?P<output>.*?)```)?",
    re.S,
)
PAGES = {
    path.name: path
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if SNIPPET.search(path.read_text(encoding="utf-8"))
}
NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
DEFAULT_RTOL = 1e-4
# Linux allows a process 65,530 memory maps, and every cached program retains some.
MAX_MEMORY_MAPS = 40_000


class ExpectedOutput(NamedTuple):
    text: str
    rtol: float = DEFAULT_RTOL
    atol: float = 0

    def matches(self, output, allow_other_text=False):
        """Compare words exactly and numbers within the tolerance, ignoring whitespace."""
        literals = ["".join(literal.split()) for literal in re.split(NUMBER, self.text)]
        pattern = rf"(?<![\d.])({NUMBER})(?![\d.]\d)".join(
            r"\s*".join(["", *map(re.escape, literal), ""]) for literal in literals
        )
        # The lookahead lets candidate matches overlap.
        pattern = f"(?={pattern})" if allow_other_text else rf"\A{pattern}\Z"
        expected_numbers = re.findall(NUMBER, self.text)
        return any(
            all(map(self._is_close, match.groups(), expected_numbers))
            for match in re.finditer(pattern, output)
        )

    def _is_close(self, actual, expected):
        # NumPy omits trailing zeros, so the longer number gives the precision. Integers are exact.
        exponent = min(Decimal(number).as_tuple().exponent for number in (actual, expected))
        last_place = 10**exponent if exponent else 0
        limit = 1.01 * last_place + self.atol + self.rtol * abs(float(expected))
        return abs(float(actual) - float(expected)) <= limit


EXAMPLE_OUTPUTS = {
    "additive": ExpectedOutput("Noise standard deviation: 0.50", atol=0.03),
    "bias_variance": ExpectedOutput("bagged trees: bias² 0.00 + variance 0.045", rtol=0.15),
    "blend": ExpectedOutput("Posterior probability of the spline: 1.00"),
    "bootstrap": ExpectedOutput("Correlation 0.776, bca: 0.33 to 0.94", atol=0.05),
    "cluster": ExpectedOutput("weights[0] 0.357", atol=0.002),
    "coin": ExpectedOutput("The next toss is a head with probability 0.857"),
    "em_steps": ExpectedOutput("0.348 2.019", rtol=0.002),
    "encoder": ExpectedOutput("Accuracy on all rows: 1.00"),
    "galaxies": ExpectedOutput("3 full -203.18 441.61 True False -224.33", atol=0.05),
    "hybrid": ExpectedOutput("Slope: mean 2.00", atol=0.03),
    "influence": ExpectedOutput("by influence 0.029, by the bootstrap 0.029", atol=0.002),
    "minibatch": ExpectedOutput("Weights: [0.494 0.304 0.202]"),
    "mixture_fit": ExpectedOutput("3 tied (best) -1126.32 2314.30"),
    "mixture_posterior": ExpectedOutput("the mean durations: [2.17 2.33]", atol=0.01),
    "motorcycle": ExpectedOutput("tau = 2300: 12.0 effective", rtol=0.002),
    "overlapping_events": ExpectedOutput(
        "ordinary: out-of-bag error 0.73, test error 1.26", rtol=0.1
    ),
    "own_model": ExpectedOutput("The draws agree with NUTS"),
    "trees_and_lines": ExpectedOutput("out-of-bag RMSE: 29 g", atol=2),
    "votes": ExpectedOutput("Vote of 101 members with accuracy 0.6: 0.979"),
}


@contextlib.contextmanager
def enable_optimizations():
    """Compile with LLVM's optimizations, for a program that runs longer than it compiles."""
    previous = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", previous)


EXAMPLE_CONTEXTS = {"galaxies": enable_optimizations, "hybrid": disable_strict_checks}


@pytest.fixture(autouse=True)
def _isolate_program(tmp_path, monkeypatch):
    """Run in a temporary directory. Tests share compiled programs while the memory maps allow."""
    monkeypatch.chdir(tmp_path)
    with np.printoptions():
        yield
    plt.close("all")
    memory_maps = Path("/proc/self/maps")
    if memory_maps.exists() and memory_maps.read_bytes().count(b"\n") > MAX_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.mark.parametrize(
    ("output", "is_match"),
    [
        ("mean  [ 0.357 -2.0 ] K = 3\n", True),
        ("mean [0.359 -2.0] K = 3", False),
        ("mean [0.356 2.0] K = 3", False),
        ("mean [0.356 -2.05] K = 3", False),
        ("mean [0.356 -2.0] K = 4", False),
        ("mode [0.356 -2.0] K = 3", False),
        ("mean [0.356 nan] K = 3", False),
        ("mean [0.356 -2.0] K = 3 5", False),
    ],
)
def test_output_comparison_ignores_only_whitespace_and_rounding(output, is_match):
    assert ExpectedOutput("mean [0.356 -2.0] K = 3").matches(output) is is_match


def test_demo_prints_its_device_and_summary_and_saves_a_figure(capsys):
    assert main() == 0
    output = capsys.readouterr().out
    assert re.match(r"jaxstat on (cpu|gpu)", output)
    assert "log_likelihood=-1130.26" in output
    assert "The draws agree with NUTS" in output
    assert re.search(r"weights\[0\] +0\.35\d", output)
    assert plt.imread("faithful.png").std() > 0


@pytest.mark.parametrize("page", PAGES)
def test_snippets_print_the_documented_output(page, capsys):
    text, namespace, mismatches = PAGES[page].read_text(encoding="utf-8"), {}, []
    for snippet in SNIPPET.finditer(text):
        exec(snippet["code"], namespace)
        output = capsys.readouterr().out
        tolerance = re.findall(r"(\w+)=(\S+)", snippet["tolerance"] or "")
        expected = ExpectedOutput(snippet["output"] or "", **{k: float(v) for k, v in tolerance})
        if not expected.matches(output):
            mismatches.append((snippet, output))
    if mismatches and os.environ.get("UPDATE_DOCS"):
        for snippet, output in reversed(mismatches):
            assert snippet["output"] is not None, f"Add a text block for:\n{output}"
            text = text[: snippet.start("output")] + output + text[snippet.end("output") :]
        PAGES[page].write_text(text, encoding="utf-8")
    else:
        assert [output for _, output in mismatches] == [s["output"] for s, _ in mismatches]


@pytest.mark.parametrize("name", EXAMPLE_OUTPUTS)
def test_example_prints_its_result_and_saves_its_gallery_figure(name, capsys):
    with EXAMPLE_CONTEXTS.get(name, contextlib.nullcontext)():
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    output = capsys.readouterr().out
    assert EXAMPLE_OUTPUTS[name].matches(output, allow_other_text=True), output
    assert Path(f"{name}.png").exists() == (ROOT / "docs" / "figures" / f"{name}.png").exists()


def test_every_example_has_an_expected_output():
    assert set(EXAMPLE_OUTPUTS) == {script.stem for script in ROOT.glob("examples/*.py")}


def test_examples_call_every_plot_function():
    text = "".join(script.read_text(encoding="utf-8") for script in ROOT.glob("examples/*.py"))
    assert set(re.findall(r"js\.plot\.(\w+)", text)) == set(js.plot.__all__)
