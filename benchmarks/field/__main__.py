"""Race ortcore against ONNX Runtime on everyday workloads, building the models that are missing.

The exit status is 1 if a workload fails, or its answer drifts or is unlike ONNX Runtime's.
"""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path

from benchmarks import limits, models, turns
from benchmarks.field import builders, tables, workloads
from benchmarks.field.race import Schedule, race
from benchmarks.isolated import in_new_process
from ortcore.planning.selection import CPU, PROVIDERS_VARIABLE, parse_providers
from ortcore_native.runtime.threads import usable_cores


def _arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.field", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="WORD", help="parts of the names that --list prints")
    add(
        "--providers",
        type=parse_providers,
        # Left in the environment, the variable would override this option.
        default=os.environ.pop(PROVIDERS_VARIABLE, "").strip() or CPU,
        help="for ortcore: comma-separated names, or a JSON list",
    )
    folder = models.cache_folder() / "field"
    add("--models", type=Path, default=folder, metavar="FOLDER", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    add("--turns", type=int, default=Schedule.turns, help="for each runtime on each workload")
    add("--openvino", action="store_true", help="also time plain OpenVINO, where it is right")
    add("--list", action="store_true", help="print the workloads' names, and stop")
    add("--build", action="store_true", help="build the missing models, and stop")
    given = parser.parse_args()
    if unknown := [word for word in given.only or () if not workloads.select([word])]:
        parser.error(f"no workload matches {', '.join(unknown)}; see --list")
    if given.turns < 1:
        parser.error("--turns must be at least 1")
    return given


def _build_missing(chosen, folder):
    for _, workload in chosen:
        for name in workload.files:
            if (folder / name).exists():
                continue
            try:
                # The exporters' threads and memory must be gone before anything is timed.
                in_new_process(builders.have, folder, name)
            except ImportError as error:
                sys.exit(f"Cannot build {name}: {error}. `python dev.py field` has what it needs.")


def _measure(family, workload, given):
    row = tables.Row(family, workload.name)
    schedule = Schedule(given.turns, with_openvino=given.openvino)
    try:
        row.result = race(workload, given.models, given.providers, schedule)
    except RuntimeError as error:
        row.failure = str(error)
    except (EOFError, ConnectionError):
        row.failure = "a process died"
    if row.result and workload.count:
        work = workload.count(*workload.paths(given.models))
        timed = row.result.ours.seconds
        row.work = {(phase, unit): work[phase, unit] for phase, unit in work if phase in timed}
    return row


def _race_all(chosen, given):
    """Prints each row when it is ready."""
    rows = []
    print(tables.ratios_head(), flush=True)
    for family, members in itertools.groupby(chosen, lambda pair: pair[0]):
        for _, workload in members:
            rows.append(_measure(family, workload, given))
            print(tables.ratios_line(rows[-1]), flush=True)
        print(tables.means_line(family, [row for row in rows if row.family == family]))
    print(tables.means_line("all", rows))
    return rows


def _record(row):
    record = {"family": row.family, "name": row.name}
    if not row.result:
        return record | {"failure": row.failure}
    rates = [dict(zip(("phase", "unit", "peer", "ours"), rate)) for rate in row.rates()]
    return record | dataclasses.asdict(row.result) | {"ratios": row.result.ratios(), "rates": rates}


def main():
    given = _arguments()
    chosen = workloads.select(given.only)
    if given.list:
        print(*(f"{family}/{workload.name}" for family, workload in chosen), sep="\n")
        return
    _build_missing(chosen, given.models)
    if given.build:
        return

    cores = usable_cores()
    best = {"GFLOP/s": limits.gigaflops(cores), "GB/s": limits.gigabytes_per_second(cores)}
    print(f"{turns.machine()}. Providers: {json.dumps(given.providers)}.")
    print(f"Limits on {cores} cores: {best['GFLOP/s']:.0f} GFLOP/s, {best['GB/s']:.1f} GB/s.\n")
    rows = _race_all(chosen, given)
    if any(row.work for row in rows):
        print("", *tables.rates_table(rows, best), sep="\n")
    if given.json:
        report = {"machine": turns.machine(), "limits": best, "providers": given.providers}
        report |= {"workloads": [*map(_record, rows)], "geometric_means": tables.means(rows)}
        given.json.write_text(json.dumps(report, indent=2) + "\n")
    if any(not row.result or row.result.faults for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
