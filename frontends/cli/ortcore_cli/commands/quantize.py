"""`ortcore quantize`."""

import argparse
import functools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ortcore.errors import InvalidArgument, warn
from ortcore.frontend import Model, constant, format_bytes, load, walk, write_model
from ortcore_cli.commands import arguments as shared
from ortcore_cli.output import format_table, show
from ortcore_cli.quantization.matrices import Matrix
from ortcore_cli.quantization.quantizer import Quantizer
from ortcore_cli.tools.error import relative_error
from ortcore_cli.tools.setup import Feed, Setup, run_feeds, warm_up
from ortcore_cli.tools.timing import TURNS, time_calls

# Those that ONNX Runtime's kernels have.
_BLOCK_SIZES = 16, 32, 64, 128, 256
_TURN_SECONDS = 0.1
_LISTED = 10


@dataclass
class Figures:
    bytes: int
    # For one pass over the samples.
    ms: float | None = None
    error: float | None = None


@dataclass(frozen=True)
class Report:
    files: list[Path]
    before: Figures
    after: Figures
    # Names of nodes.
    quantized: list[str]
    spared: list[str]
    # By node, why its weights cannot be quantized.
    refused: dict[str, str]
    # The float matrices and filters that are left, by the operator that reads them.
    float_bytes: dict[str, int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_session(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--to", choices=("int8", "int4"), required=True)
    parser.add_argument(
        "--block-size",
        type=int,
        choices=_BLOCK_SIZES,
        default=32,
        help="how many int4 weights share a scale",
    )
    shared.add_inputs(parser)
    parser.add_argument("--tolerance", type=float, help="relative L2 error allowed on --input")


def run(arguments: argparse.Namespace) -> None:
    tolerance, output = arguments.tolerance, arguments.output
    if tolerance is not None and not (tolerance >= 0 and arguments.input):
        raise InvalidArgument("--tolerance must be 0 or more, and needs samples from --input.")
    setup = shared.setup(arguments)
    weights_file, originals = Path(f"{output}.data"), _files_of(setup.model)
    _check_targets([output, weights_file], originals)
    feeds = shared.feeds(arguments, setup.model.inputs) if arguments.input else []
    if feeds:
        setup.outputs(*feeds)  # Samples that do not fit should fail before any work is done.

    quantizer = Quantizer(setup, arguments.to, arguments.block_size)
    chosen = quantizer.matrices if tolerance is None else quantizer.within(feeds, tolerance)
    model = quantizer.model(chosen)
    if fixed := len(setup.model.overridable) - len(model.overridable):
        warn(f"{fixed} of the initializers that the model lists as inputs can no longer be fed.")
    declared = replace(model, inputs=(*model.inputs, *model.overridable))
    files = write_model(declared, (), output, weights_file=weights_file.name)

    report = Report(
        files,
        Figures(_size(originals)),
        Figures(_size(files)),
        _node_names(chosen),
        _node_names(matrix for matrix in quantizer.matrices if matrix not in chosen),
        quantizer.refusals,
        _float_bytes(model, setup.model),
    )
    if feeds:
        _measure(report, setup, replace(setup, model=load(output)), feeds)
    show(arguments, asdict(report), _lines(report, arguments.to))


def _files_of(model: Model) -> list[Path]:
    assert model.path is not None
    return [model.path, *{(model.path.parent / name).resolve() for name in model.data_files}]


def _check_targets(targets: Iterable[Path], originals: Sequence[Path]) -> None:
    for target in filter(Path.exists, targets):
        if target.is_dir():
            raise InvalidArgument(f"{str(target)!r} is a folder: --output names a file.")
        if any(map(target.samefile, originals)):
            raise InvalidArgument(
                f"{str(target)!r} is the model itself, or its weights: choose another output."
            )


def _size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _node_names(matrices: Iterable[Matrix]) -> list[str]:
    return [str(node.name) for matrix in matrices for node in matrix.nodes]


def _float_bytes(model: Model, original: Model) -> dict[str, int]:
    readers = {v: node.op_type for node in walk(model.graph) for v in node.inputs if v}
    sizes = Counter[str]()
    for value, op_type in readers.items():
        array = constant(value) if value.name in original.graph.initializers else None
        if array is not None and array.ndim > 1 and array.size and "float" in array.dtype.name:
            sizes[op_type] += array.nbytes
    return dict(sizes.most_common())


def _measure(report: Report, before: Setup, after: Setup, feeds: Sequence[Feed]) -> None:
    with before.open() as original, after.open() as smaller:
        calls = [functools.partial(run_feeds, engine, *feeds) for engine in (original, smaller)]
        for engine in (original, smaller):
            warm_up(engine, *feeds)
        turns = [[time_calls(call, _TURN_SECONDS) for call in calls] for _ in range(TURNS)]
        exact = calls[0]()
        for figures, call, times in zip((report.before, report.after), calls, zip(*turns)):
            figures.ms = 1e3 * statistics.median(map(statistics.median, times))
            figures.error = relative_error(call(), exact)


def _lines(report: Report, target: str) -> Iterator[str]:
    before, after = report.before, report.after
    rows = [["size", format_bytes(before.bytes), format_bytes(after.bytes)]]
    if before.ms and after.ms:
        rows += [
            ["time", f"{before.ms:.3f} ms", f"{after.ms:.3f} ms"],
            ["speed", "1.00", f"{before.ms / after.ms:.2f}"],
            ["error", f"{before.error:.1e}", f"{after.error:.1e}"],
        ]
    yield format_table(("", "before", "after"), rows)
    yield ""
    yield f"Nodes quantized for {target}: {len(report.quantized)}."
    if report.spared:
        yield from _listed("Spared, to stay within the tolerance", report.spared)
    if report.refused:
        yield from _listed("Not quantized", [f"{n}: {why}" for n, why in report.refused.items()])
    if report.float_bytes:
        left = (f"{format_bytes(size)} in {name}" for name, size in report.float_bytes.items())
        yield f"Weights still in floats: {', '.join(left)}."
    if not before.ms:
        yield "The error was not measured: give samples with --input."
    yield from (f"Wrote {path}" for path in report.files)


def _listed(title: str, items: Sequence[str]) -> Iterator[str]:
    yield f"{title}: {len(items)}."
    yield from (f"  {item}" for item in items[:_LISTED])
    if len(items) > _LISTED:
        yield "  ... (--json lists them all)"
