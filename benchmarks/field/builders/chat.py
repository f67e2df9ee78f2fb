"""SmolLM2-135M-Instruct, as three exporters write it."""

import os
import subprocess
import sys

from benchmarks.field.builders.sources import from_optimum

_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _from_genai(folder, precision, environment=None):
    """With GroupQueryAttention, and for "int4" MatMulNBits at accuracy_level 4."""
    from huggingface_hub import snapshot_download

    command = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    command += ["-i", snapshot_download(_REPOSITORY), "-o", folder, "-c", folder.parent / "cache"]
    command += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True, env=environment, stdout=sys.stderr)


def genai_fp32(out, have):
    _from_genai(out / "smol_fp32", "fp32")


def genai_int4(out, have):
    _from_genai(out / "smol_int4", "int4")


def genai18_int4(out, have):
    """This exporter needs transformers 5 and optimum needs 4, so it is installed apart."""
    packages = out / "packages"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", packages]
    subprocess.run([*install, "transformers==5.27.1", "numpy==2.4.6"], check=True)
    subprocess.run([*install, "--no-deps", "onnxruntime-genai==0.18.0"], check=True)
    _from_genai(out / "smol_int4_genai18", "int4", {**os.environ, "PYTHONPATH": str(packages)})


def standard_operators(out, have):
    from_optimum(_REPOSITORY, "text-generation-with-past", out / "smol_optimum")


def _genai_files(folder):
    settings = "genai_config.json", "tokenizer_config.json", "chat_template.jinja"
    names = *settings, "model.onnx.data", "model.onnx", "tokenizer.json"
    return [f"{folder}/{name}" for name in names]


RECIPES = {
    genai_fp32: _genai_files("smol_fp32"),
    genai_int4: _genai_files("smol_int4"),
    genai18_int4: _genai_files("smol_int4_genai18"),
    standard_operators: ["smol_optimum/model.onnx", "smol_optimum/tokenizer.json"],
}
