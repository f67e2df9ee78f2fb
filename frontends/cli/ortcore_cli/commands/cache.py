"""`ortcore cache`."""

import argparse

from ortcore.frontend import CACHE_VARIABLE, default_cache, format_bytes
from ortcore_cli.output import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove its entries")


def run(arguments: argparse.Namespace) -> None:
    if (cache := default_cache()) is None:
        facts = {"folder": None, "entries": 0, "bytes": 0}
        show(arguments, facts, [f"The cache is off, since {CACHE_VARIABLE} is empty."])
        return
    if arguments.clear:
        cache.evict(0)
    sizes = [size for _, size, _ in cache.entries()]
    limit = format_bytes(cache.max_bytes)
    lines = [
        str(cache.folder),
        f"{len(sizes)} entries, {format_bytes(sum(sizes))} of at most {limit}",
    ]
    if cache.folder.exists() and not cache.is_private:
        lines.append("It is not used, since others can write to it.")
    show(
        arguments, {"folder": str(cache.folder), "entries": len(sizes), "bytes": sum(sizes)}, lines
    )
