"""Time the zoo, and estimators at everyday sizes. A ratio is ONNX Runtime's time over ours."""

import argparse
import re
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import turns
from benchmarks.zoo import estimators as everyday
from ortcore.planning.selection import parse_providers
from tests.zoo import store
from tests.zoo.architectures import table as architectures
from tests.zoo.estimators import table as estimators
from tests.zoo.judge import TOLERANCE, relative_error
from tests.zoo.runner import Runner


def chosen_cases(pattern):
    """One export of each model: the first with free sizes."""
    found = {}
    for case in (*everyday.cases(), *estimators.cases(), *architectures.cases()):
        if not case.excluded and "fixed" not in case.name and pattern.search(case.name):
            found.setdefault(re.sub("(-dynamo|-torchscript)?-free", "", case.name), case)
    return list(found.values())


def timed_samples(case, folder):
    """By family: an estimator's smallest and largest batches, and an architecture's first."""
    group, samples = case.name.split("/")[0], store.load_samples(folder)
    if group == "transformers":
        return {f"{group}, {case.arguments[1]}": samples[0]}
    return {f"{group}, {sample.label}": sample for sample in (samples[0], samples[-1])}


def median_seconds(session, sample, seconds):
    # An unpickled array has a dtype object of its own, unlike those that callers make.
    feed = {
        name: x.astype(x.dtype.name) if isinstance(x, np.ndarray) else x
        for name, x in sample.feed.items()
    }
    session.run(None, feed)
    return statistics.median(turns.time_calls(lambda: session.run(None, feed), seconds, 2))


def race(path, samples, providers, seconds):
    """Yields each family's ratio, with a line about it."""
    session = turns.open_runtime(turns.ORTCORE, path, providers)
    ours = [median_seconds(session, sample, seconds) for sample in samples.values()]
    # It is opened last, and closed before the next model, since its idle threads spin for long.
    peer = turns.open_runtime(turns.ONNXRUNTIME, path)
    theirs = [median_seconds(peer, sample, seconds) for sample in samples.values()]
    for (family, sample), own, other in zip(samples.items(), ours, theirs):
        error = max(map(relative_error, session.run(None, sample.feed), sample.peer))
        note = f", differs by {error:.0e}" if error >= TOLERANCE else ""
        yield family, other / own, f"{sample.label}: {1e6 * own:.0f} us{note}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add("--providers", type=parse_providers, help="names, or a JSON list with options")
    add("--match", type=re.compile, default="", help="a regular expression for case names")
    add("--folder", type=Path, default=store.default_root(), help="where exported files are kept")
    add("--seconds", type=float, default=0.05, help="how long each runtime repeats each call")
    given = parser.parse_args()

    cases = chosen_cases(given.match)
    with Runner(given.folder, given.providers) as runner:
        for case in cases:
            if failure := runner.export(case):
                parser.exit(1, f"{case.name}: {failure.detail}\n")
    print(turns.machine())
    families = defaultdict(dict)
    for case in cases:
        folder = given.folder / case.name
        samples = timed_samples(case, folder)
        for family, ratio, line in race(
            folder / store.MODEL, samples, given.providers, given.seconds
        ):
            families[family][case.name] = ratio
            print(f"{ratio:6.2f} {case.name}, {line}", flush=True)
    print("\n| Family | Models | Geometric mean | Worst |\n|---|---|---|---|")
    for family, ratios in families.items():
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        print(f"| {family} | {len(ratios)} | {mean:.2f} | {ratios[worst]:.2f} ({worst}) |")


if __name__ == "__main__":
    main()
