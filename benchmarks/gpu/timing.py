"""Times one model on some providers, and prints a JSON row for each workload and precision."""

import argparse
import json

from benchmarks import models
from benchmarks.gpu import chat, speed
from benchmarks.gpu.architectures import ARCHITECTURES
from benchmarks.gpu.backends import BACKENDS
from benchmarks.gpu.chat_model import SMOLLM2, TINY

MODELS, REHEARSED = ("chat", *ARCHITECTURES), ("chat", "minilm")
_SECONDS = 0.5


def rows(name, backends, rehearses):
    seconds = 0 if rehearses else _SECONDS
    if name == "chat":
        small = chat.Chat("A tiny Llama", TINY, 20, 28)
        chosen = small if rehearses else chat.Chat("SmolLM2 in 4 bits", SMOLLM2, 128, 256)
        return chat.measure(chosen, backends, seconds, rehearses)
    workloads = [workload for workload in models.WORKLOADS if workload.model == name]
    workloads = [models.Workload("MiniLM 1x4", "minilm", 1, 4)] if rehearses else workloads
    return speed.measure(name, workloads, backends, seconds, rehearses)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.timing", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("providers", nargs="+", choices=BACKENDS)
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    if given.rehearse:
        from tests.plugins.cuda.double import pretend_in_worker

        pretend_in_worker()
    for row in rows(given.model, [BACKENDS[key] for key in given.providers], given.rehearse):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
