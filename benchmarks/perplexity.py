"""The perplexity of SmolLM2-135M-Instruct as `ortcore quantize` and onnxruntime-genai's builder
quantize it: `python -m benchmarks.perplexity`.

The exit status is 1 if a builder's 4-bit model is better than ortcore's on any text. The models are
built with the `field` dependency group if they are missing.
"""

import argparse
import ast
import contextlib
import io
import json
import sys
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import ortcore_cli
from benchmarks import models, turns
from benchmarks.field import builders

ORIGINAL, OURS = "float32", "ortcore int4"
FOLDERS = {
    ORIGINAL: "smol_fp32",
    "builder 0.11.4": "smol_int4",
    "builder 0.18.0": "smol_int4_genai18",
}
WINDOW = 512


def language_reference():
    return "\n".join(dict.fromkeys(topics.values()))


def module_docstrings():
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    found = (ast.get_docstring(ast.parse(path.read_bytes())) for path in sources)
    return "\n\n".join(filter(None, found))


def windows(tokenizer, text, count):
    """Up to `count` stretches of the text's tokens, evenly spread over it."""
    ids = np.array(tokenizer.encode(text).ids, np.int64)
    if len(ids) < WINDOW:
        sys.exit(f"A text has {len(ids)} tokens, and needs at least {WINDOW}.")
    whole = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    return whole[np.unique(np.linspace(0, len(whole) - 1, count).astype(int))]


def loss(session, ids, empty_cache):
    """The mean negative log-likelihood of each token after the first."""
    feed = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
    for port in session.get_inputs():
        if port.name not in feed:
            feed[port.name] = empty_cache
    logits = session.run(["logits"], feed)[0][0, :-1]
    logits -= logits.max(1, keepdims=True)
    chosen = logits[np.arange(len(logits)), ids[1:]]
    return float(np.mean(np.log(np.exp(logits).sum(1)) - chosen))


def perplexity(session, text, empty_cache):
    return np.exp(np.mean([loss(session, ids, empty_cache) for ids in text]))


def quantized(original, folder, target):
    output = folder / f"{target}.onnx"
    with contextlib.redirect_stdout(io.StringIO()):
        status = ortcore_cli.main(
            ["quantize", str(original), f"--output={output}", f"--to={target}"]
        )
    return output if status == 0 else sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=models.cache_folder() / "field")
    parser.add_argument("--text", type=Path, nargs="+", help="files, in place of Python's own text")
    parser.add_argument("--windows", type=int, default=12, help=f"of {WINDOW} tokens, in each text")
    parser.add_argument("--runtime", choices=(turns.ORTCORE, turns.ONNXRUNTIME), default="ortcore")
    arguments = parser.parse_args()

    paths = {
        label: builders.model_folder(arguments.models, folder) / "model.onnx"
        for label, folder in FOLDERS.items()
    }
    tokenizer = Tokenizer.from_file(str(paths[ORIGINAL].with_name("tokenizer.json")))
    config = json.loads(paths[ORIGINAL].with_name("genai_config.json").read_bytes())
    heads, size = (config["model"]["decoder"][key] for key in ("num_key_value_heads", "head_size"))
    empty_cache = np.zeros((1, heads, 0, size), np.float32)
    texts = {path.name: path.read_text(encoding="utf-8") for path in arguments.text or ()}
    texts = texts or {"Language reference": language_reference(), "Docstrings": module_docstrings()}
    samples = [windows(tokenizer, text, arguments.windows) for text in texts.values()]

    print(f"| Model | MB | {' | '.join(texts)} |\n|---|---|{'---|' * len(texts)}")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for target in ("int4", "int8"):
            paths[f"ortcore {target}"] = quantized(paths[ORIGINAL], Path(folder), target)
        for label, path in paths.items():
            session = turns.open_runtime(arguments.runtime, path)
            results[label] = np.array([perplexity(session, text, empty_cache) for text in samples])
            del session  # Windows cannot remove a file that is mapped.
            size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            cells = " | ".join(f"{figure:.2f}" for figure in results[label])
            print(f"| {label} | {size / 1e6:.1f} | {cells} |", flush=True)
    return any((results[label] < results[OURS]).any() for label in FOLDERS if label != ORIGINAL)


if __name__ == "__main__":
    sys.exit(int(main()))
