"""SmolLM2-135M-Instruct through `ortcore.generate`: `python -m benchmarks.generation PART`.

speed: the 4-bit model's decode rate, in turns with onnxruntime-genai and llama.cpp.
cluster: the float32 model's greedy tokens against ONNX Runtime's, here and on four Ray nodes of
which one is killed midway. The exit status is 1 if any token differs.

The models are built with the `field` dependency group if they are missing.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import limits, models, turns
from benchmarks.field import builders
from benchmarks.field.weights import product_weights
from benchmarks.isolated import in_new_process

PROMPT = "Write a long story about a lighthouse keeper."
TOKENS = 64
GENAI = "onnxruntime-genai"
# Three nodes with this share of the weights hold the model, and the fourth is a spare.
NODES, BUDGET_SHARE = 4, 0.45


def ortcore_turn(state, folder):
    import ortcore

    if not state:
        state["model"] = ortcore.TextModel(folder)
    generation = state["model"].generate(PROMPT, max_tokens=TOKENS)
    list(generation)
    return generation.tokens_per_second, generation.prompt_tokens


def genai_turn(state, folder, prompt, threads):
    """As ortcore's, each step runs the model, chooses a token and decodes it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    if not state:
        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        state["model"] = genai.Model(config)
        state["tokenizer"] = genai.Tokenizer(state["model"])
    parameters = genai.GeneratorParams(state["model"])
    parameters.set_search_options(do_sample=False, max_length=len(prompt) + TOKENS + 1)
    generator = genai.Generator(state["model"], parameters)
    stream = state["tokenizer"].create_stream()
    generator.append_tokens(prompt)
    generator.generate_next_token()
    start, steps = time.perf_counter(), 0
    while steps < TOKENS - 1 and not generator.is_done():
        generator.generate_next_token()
        stream.decode(generator.get_next_tokens()[0])
        steps += 1
    return steps / (time.perf_counter() - start)


def write_gguf(path):
    """SmolLM2-135M's shapes, with random Q4_0 weights and no tokenizer."""
    import gguf

    layers, width, inner, heads, cache_heads, vocabulary = 30, 576, 1536, 9, 3, 49152
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(cache_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    narrow = width // heads * cache_heads
    rows = {"attn_q": width, "attn_k": narrow, "attn_v": narrow, "attn_output": width}
    rows |= {"ffn_gate": inner, "ffn_up": inner}
    layer = {name: (count, width) for name, count in rows.items()} | {"ffn_down": (width, inner)}
    matrices = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_0
    for name, shape in {"token_embd": (vocabulary, width), **matrices}.items():
        codes = gguf.quants.quantize(random.standard_normal(shape, np.float32) / 50, kind)
        writer.add_tensor(f"{name}.weight", codes, raw_dtype=kind)
    norms = [f"blk.{n}.{name}_norm" for n in range(layers) for name in ("attn", "ffn")]
    for name in (*norms, "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_turn(program, path, depth, threads):
    """llama-bench times the model alone: it chooses and decodes no token."""
    options = {"-m": path, "-p": 0, "-n": TOKENS, "-d": depth, "-t": threads, "-r": 1, "-o": "json"}
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return result["avg_ts"]


def speed(arguments):
    from ortcore_native.runtime.threads import usable_cores

    folder, threads = builders.model_folder(arguments.models, "smol_int4"), usable_cores()
    with turns.process() as ours, turns.process() as theirs, tempfile.TemporaryDirectory() as temp:
        _, prompt = ours(ortcore_turn, folder)
        theirs(genai_turn, folder, prompt, threads)
        runtimes = {
            turns.ORTCORE: lambda: ours(ortcore_turn, folder)[0],
            GENAI: lambda: theirs(genai_turn, folder, prompt, threads),
        }
        if arguments.llama:
            write_gguf(path := Path(temp, "model.gguf"))
        else:
            print("llama.cpp is left out: llama-bench is not on the PATH.")
        for program in arguments.llama:
            runtimes[program] = functools.partial(llama_turn, program, path, len(prompt), threads)
        found = {runtime: [] for runtime in runtimes}
        for _ in range(arguments.turns):
            for runtime, turn in runtimes.items():
                time.sleep(turns.PAUSE_SECONDS)
                found[runtime].append(turn())
    rates = {runtime: statistics.median(values) for runtime, values in found.items()}
    print(f"{turns.machine()}; {TOKENS} tokens after a prompt of {len(prompt)}")
    for runtime, rate in rates.items():
        spread = f"{min(found[runtime]):.0f} to {max(found[runtime]):.0f}"
        ratio = rates[turns.ORTCORE] / rate
        print(
            f"{runtime}: {rate:.0f} tokens a second ({spread}); ortcore has {ratio:.2f} times that"
        )
    read = 1e-9 * product_weights(folder / "model.onnx").bytes * rates[turns.ORTCORE]
    bandwidth = limits.gigabytes_per_second(threads)
    print(f"The file's weights at {read:.1f} GB/s: {read / bandwidth:.0%} of {bandwidth:.1f} GB/s")


def reference_tokens(folder, prompt):
    """ONNX Runtime reads the whole text for each token, so that no cache is involved."""
    session = turns.open_runtime(turns.ONNXRUNTIME, folder / "model.onnx")
    pasts = [arg for arg in session.get_inputs() if arg.name.startswith("past")]
    empty = {arg.name: np.zeros((1, arg.shape[1], 0, arg.shape[3]), np.float32) for arg in pasts}
    names, tokens = {arg.name for arg in session.get_inputs()}, list(prompt)
    for _ in range(TOKENS):
        ids = np.array([tokens])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
        feed["position_ids"] = np.arange(len(tokens))[None]
        (logits,) = session.run(["logits"], {name: feed[name] for name in names})
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@contextlib.contextmanager
def nodes(budget):
    from ortcore.cluster import LocalCluster

    with LocalCluster() as cluster:
        cluster.add_node("head", cpus=0)
        for _ in range(NODES):
            cluster.add_node(cpus=1, env={"ORTCORE_WEIGHT_BUDGET": str(budget)})
        yield cluster


def crossing_bytes(model, repeats):
    """The tokens read, and what crossed between the stages for the one after them."""
    generation = model.generate(" ".join([PROMPT] * repeats), max_tokens=1)
    list(generation)
    hops = model.session.explain().transfers
    return len(generation.prompt_tokens), sum(hop.bytes for hop in hops)


def cluster(arguments):
    import ortcore

    folder = builders.model_folder(arguments.models, arguments.float32)
    local = ortcore.generate(folder, PROMPT, max_tokens=TOKENS)
    list(local)
    expected = in_new_process(reference_tokens, folder, local.prompt_tokens)
    runs = {"Locally": local}
    size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
    with (
        nodes(int(BUDGET_SHARE * size)) as running,
        ortcore.TextModel(folder, address=running.address) as model,
    ):
        list(runs.setdefault("On the nodes", model.generate(PROMPT, max_tokens=TOKENS)))
        stages = model.session.explain().stages
        shares = ", ".join(f"{stage.weight_bytes / 1e6:.0f}" for stage in stages)
        print(f"Stages of {shares} MB, in budgets of {BUDGET_SHARE * size / 1e6:.0f} MB")
        for repeats in (1, 100):
            print("After {} tokens, {} bytes cross for one".format(*crossing_bytes(model, repeats)))
        runs["With a node killed"] = generation = model.generate(PROMPT, max_tokens=TOKENS)
        while len(generation.tokens) < TOKENS // 2:
            next(generation)
        next(node for node in running.nodes if node.id == stages[1].host).kill()
        start = time.perf_counter()
        next(generation)
        print(f"The text went on {time.perf_counter() - start:.0f} s after the kill")
        list(generation)
    for name, run in runs.items():
        same = sum(ours == theirs for ours, theirs in zip(run.tokens, expected))
        print(f"{name}: {same} of {TOKENS} tokens equal, {run.tokens_per_second:.1f} a second")
    return int(any(run.tokens != expected for run in runs.values()))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parts = {"speed": speed, "cluster": cluster}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--models", type=Path, default=models.cache_folder() / "field")
    parser.add_argument("--turns", type=int, default=7)
    found = [program for program in ["llama-bench"] if shutil.which(program)]
    parser.add_argument("--llama", nargs="*", default=found, help="builds of llama-bench")
    parser.add_argument("--float32", choices=("smol_fp32", "smol_optimum"), default="smol_fp32")
    arguments = parser.parse_args()
    return parts[arguments.part](arguments)


if __name__ == "__main__":
    sys.exit(main())
