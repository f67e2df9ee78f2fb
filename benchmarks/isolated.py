"""Measuring memory and load time, each in a process of its own."""

import gc
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil

# A label, and the module and provider that it stands for.
RUNTIMES = {
    "ortcore": ("ortcore", "CPUExecutionProvider"),
    "numpy": ("ortcore", "NumPyExecutionProvider"),
    "openvino": ("ortcore", "OpenVINOExecutionProvider"),
    "onnxruntime": ("onnxruntime", "CPUExecutionProvider"),
}


def in_new_process(function, *arguments):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def opener(runtime):
    module, provider = RUNTIMES[runtime]
    session_class = importlib.import_module(module).InferenceSession
    return lambda model: session_class(model, providers=[provider])


def resident_mib():
    gc.collect()
    return psutil.Process().memory_info().rss / 2**20
