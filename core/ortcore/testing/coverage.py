"""`python -m ortcore.testing.coverage`: the operator versions that have no kernel.

With `--table`, it prints the table of operators by provider instead.
"""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Collection, Iterator
from typing import cast

import onnx

from ortcore.graph.nodes import CONTROL_FLOW
from ortcore.graph.old_opsets import OLDEST_OPSET
from ortcore.graph.schemas import find_schema, newest_opsets
from ortcore.kit.kernel_provider import KernelProvider
from ortcore.kit.registry import KernelRegistry
from ortcore.planning.discovery import catalog

_RUN_BY_CORE = {*CONTROL_FLOW, "Constant"}


def standard_versions() -> dict[tuple[str, str], list[int]]:
    """Each standard operator's versions that are in force at some opset that ortcore supports."""
    found: dict[tuple[str, str], set[int]] = {}
    for definition in onnx.defs.get_all_schemas_with_history():
        domain, name = definition.domain, definition.name
        oldest = 1 if domain else OLDEST_OPSET
        schema = find_schema(domain, name, max(definition.since_version, oldest))
        if schema and domain in newest_opsets():
            found.setdefault((domain, name), set()).add(schema.version)
    return {key: sorted(versions) for key, versions in sorted(found.items())}


def how_it_runs(kernels: KernelRegistry, domain: str, op_type: str, version: int) -> str | None:
    """One of "core", "kernel" and "expanded", or None for a gap."""
    if not domain and op_type in _RUN_BY_CORE:
        return "core"
    known = (k for k in kernels if (k.domain, k.op_type) == (domain, op_type))
    if any(k.since <= version <= k.until for k in known):
        return "kernel"
    schema = find_schema(domain, op_type, version)
    is_expanded = schema and schema.is_function and not kernels.knows(domain, op_type)
    return "expanded" if is_expanded else None


def gaps(kernels: KernelRegistry) -> list[str]:
    return [
        f"{domain or 'ai.onnx'} {op_type} version {version}"
        for (domain, op_type), versions in standard_versions().items()
        for version in versions
        if not how_it_runs(kernels, domain, op_type, version)
    ]


def _kernels() -> KernelRegistry:
    return cast(type[KernelProvider], catalog().last_resort).kernels


def table() -> Iterator[str]:
    """Markdown lines, with a column for each provider whose SDK is not missing."""
    last = catalog().last_resort
    others: dict[str, Collection[tuple[str, str]]] = {}
    for kind in catalog().providers.values():
        with contextlib.suppress(ImportError):
            others |= {} if kind is last else {kind.name: kind.operators()}
    versions = standard_versions()
    names = [name.removesuffix("ExecutionProvider") for name in (last.name, *others)]
    operators = sorted({*versions, *last.operators()})
    for domain, keys in itertools.groupby(operators, lambda key: key[0]):
        yield from ("", f"## {domain or 'ai.onnx'}", "")
        yield _row("Operator", "Versions", *names)
        yield _row(*["---"] * (2 + len(names)))
        for key in keys:
            ways = {how_it_runs(_kernels(), *key, v) or "missing" for v in versions.get(key, [1])}
            exact = ", ".join(sorted(ways)).replace("kernel", "yes")
            marks = ("yes" if key in claimed else "" for claimed in others.values())
            yield _row(key[1], ", ".join(map(str, versions.get(key, [1]))), exact, *marks)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> int:
    parser = argparse.ArgumentParser("python -m ortcore.testing.coverage", description=__doc__)
    parser.add_argument("--table", action="store_true")
    if parser.parse_args().table:
        print(*table(), sep="\n")
        return 0
    missing = gaps(_kernels())
    print(*missing, f"{len(missing)} gaps for onnx {onnx.__version__}", sep="\n")
    return int(bool(missing))


if __name__ == "__main__":
    sys.exit(main())
