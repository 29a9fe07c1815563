"""Count the kernel launches, memory traffic and host syncs of an optimized GPU program."""

import dataclasses
import math
import re
from collections.abc import Iterator

from jaxstat._core.execution.steps import STEP_SCOPE

COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{\n(?P<body>(?:  .*\n)*)", re.M)
INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<shape>.*?) (?P<opcode>[a-z][a-z-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)$",
    re.M,
)
REFERENCE = re.compile(r"%([\w.-]+)")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+))\[(?P<sizes>[\d,]*)\]")
# These opcodes only name or regroup buffers.
FREE_OPCODES = {"after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple"}


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel, library call or copy."""

    name: str
    shape: str
    num_bytes: int


@dataclasses.dataclass(frozen=True)
class Counts:
    """The cost of executing a region once. A loop with a dynamic bound counts as one iteration."""

    num_kernels: int
    num_bytes: int
    num_host_syncs: int

    def __str__(self) -> str:
        return (
            f"{self.num_bytes / 1e6:,.1f} MB, {self.num_kernels} kernels, "
            f"{self.num_host_syncs} host syncs"
        )


@dataclasses.dataclass(frozen=True)
class Region:
    """A program's entry point, a loop body, or a conditional with its branches as children."""

    kind: str
    scope: str
    """JAX's name stack of the operation."""
    launches: tuple[Launch, ...]
    children: tuple["Region", ...]
    trip_count: int | None = 1
    """None if the host must read a predicate from the device before each execution."""

    def count(self) -> Counts:
        """Add up the region and its children. A conditional counts as its largest branch."""
        totals = [(len(self.launches), sum(launch.num_bytes for launch in self.launches), 0)]
        for child in self.children:
            kernels, num_bytes, host_syncs = dataclasses.astuple(child.count())
            repeats = child.trip_count or 1
            host_syncs = repeats * host_syncs + (child.trip_count is None)
            totals.append((repeats * kernels, repeats * num_bytes, host_syncs))
        combine = max if self.kind == "conditional" else sum
        return Counts(*map(combine, zip(*totals, strict=True)))

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Region"]]:
        """Yield this region and all those in it, each with its nesting depth."""
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


def count_bytes(shape: str) -> int:
    """Return the size of an HLO shape, which may be a tuple."""
    return sum(
        int(array["bits"] or 8) * math.prod(map(int, re.findall(r"\d+", array["sizes"]))) // 8
        for array in ARRAY.finditer(shape)
    )


def parse_program(text: str) -> Region:
    """Parse optimized HLO into its tree of loops and conditionals."""
    computations = {
        "ENTRY" if match["entry"] else match["name"]: list(INSTRUCTION.finditer(match["body"]))
        for match in COMPUTATION.finditer(text)
    }

    def parse_region(name: str, kind: str, scope: str, trip_count: int | None = 1) -> Region:
        shapes = {instruction["name"]: instruction["shape"] for instruction in computations[name]}
        launches, children = [], []
        for instruction in computations[name]:
            opcode, attributes = instruction["opcode"], instruction["attributes"]
            inner_scope = _search(r'op_name="([^"]*)"', attributes) or ""
            if opcode == "while":
                trips = _search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
                body = _search(r"body=%([\w.-]+)", attributes)
                children.append(parse_region(body, "loop", inner_scope, trips and int(trips)))
            elif opcode == "conditional":
                names = [name for name in REFERENCE.findall(attributes) if name in computations]
                branches = tuple(parse_region(name, "branch", "") for name in names)
                children.append(Region("conditional", inner_scope, (), branches, None))
            elif opcode not in FREE_OPCODES:
                launches.append(_parse_launch(instruction, shapes))
        return Region(kind, scope, tuple(launches), tuple(children), trip_count)

    return parse_region("ENTRY", "program", "")


def _search(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match and match[1]


def _parse_launch(instruction: re.Match[str], shapes: dict[str, str]) -> Launch:
    written = count_bytes(instruction["shape"])
    read = sum(count_bytes(shapes[name]) for name in REFERENCE.findall(instruction["operands"]))
    # An update in place touches the slice alone, although its buffer is both operand and result.
    is_in_place = re.search("dynamic.update.slice", instruction["name"])
    name = _search(r'custom_call_target="([^"]*)"', instruction["attributes"])
    shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", instruction["shape"])
    num_bytes = max(read - written, 0) if is_in_place else read + written
    return Launch(name or instruction["name"], shape, num_bytes)


def find_step_loops(region: Region) -> list[Region]:
    """Return the outermost loops that jaxstat marks as taking steps, in program order."""
    if region.kind == "loop" and re.search(rf"{STEP_SCOPE}\)*/while$", region.scope):
        return [region]
    return [loop for child in region.children for loop in find_step_loops(child)]


def format_program(program: Region, num_largest: int) -> str:
    """Describe each region, and its `num_largest` kernels by memory traffic."""
    lines = []
    for depth, region in program.walk():
        title = region.kind
        if region.kind == "loop":
            title += f" x{region.trip_count}" if region.trip_count else " with a dynamic bound"
        functions = "/".join(re.findall(r"jit\((\w+)\)", region.scope)[-2:])
        lines.append(f"{'  ' * depth}{title}: {region.count()}  {functions}".rstrip())
        for launch in sorted(region.launches, key=lambda launch: -launch.num_bytes)[:num_largest]:
            size = f"{launch.num_bytes / 1e6:9,.1f} MB"
            lines.append(f"{'  ' * depth}| {size}  {launch.name}  {launch.shape[:70]}")
    lines += [f"One step: {loop.count()}" for loop in find_step_loops(program)]
    return "\n".join(lines)
