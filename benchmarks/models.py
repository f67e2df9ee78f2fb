"""The benchmark models and workloads. `python -m benchmarks.models` fetches or exports them all.

MiniLM comes from the model hub as ONNX. The others are exported from their PyTorch weights, which
needs the `export` dependency group. They are kept in ORTCORE_MODELS, by default ~/.cache/ortcore.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
HUB_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
EXPORTED = {
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "distilgpt2": "distilbert/distilgpt2",
}


def hub_file(repository, name):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))


def cache_folder():
    return Path(os.environ.get("ORTCORE_MODELS", Path.home() / ".cache/ortcore"))


def exported_path(name):
    return cache_folder() / name / "model.onnx"


def path(name):
    """The model's file, fetched or exported at first use."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if name in HUB_FILES:
        return hub_file(MINILM_REPOSITORY, HUB_FILES[name])
    if not exported_path(name).exists():
        _export(name, exported_path(name))
    return exported_path(name)


def feed(name, batch=1, length=128, seed=0):
    """Seeded inputs for a model. `length` applies to the text models."""
    rng = np.random.default_rng(seed)
    if name in ("resnet50", "vit"):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 30000, (batch, length), np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return inputs if name == "distilgpt2" else {**inputs, "token_type_ids": np.zeros_like(ids)}


@dataclass(frozen=True)
class Workload:
    label: str
    model: str
    batch: int = 1
    length: int = 128

    def feed(self, seed=0):
        return feed(self.model, self.batch, self.length, seed)


WORKLOADS = (
    Workload("MiniLM 1x16", "minilm", 1, 16),
    Workload("MiniLM 1x128", "minilm"),
    Workload("MiniLM 16x128", "minilm", 16),
    Workload("MiniLM int8 1x128", "minilm-int8"),
    Workload("ResNet-50, 1", "resnet50"),
    Workload("ResNet-50, 8", "resnet50", 8),
    Workload("ViT-B/16, 1", "vit"),
    Workload("DistilGPT2 1x64", "distilgpt2", 1, 64),
)


def _export(name, target):
    import torch
    import transformers

    is_text = name == "distilgpt2"
    kind = "AutoModelForCausalLM" if is_text else "AutoModelForImageClassification"
    model = getattr(transformers, kind).from_pretrained(EXPORTED[name])
    example = {key: torch.from_numpy(value) for key, value in feed(name, 2, 16).items()}

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            options = {"use_cache": False} if is_text else {}
            return self.model(**dict(zip(example, inputs)), **options).logits

    axes = {0: "batch", 1: "length"} if is_text else {0: "batch"}
    target.parent.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent.parent) as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        torch.onnx.export(
            Logits().eval(),
            tuple(example.values()),
            folder / target.name,
            input_names=list(example),
            output_names=["logits"],
            dynamic_shapes=((axes,) * len(example),),
            verbose=False,
        )
        folder.rename(target.parent)


if __name__ == "__main__":
    for model_name in sys.argv[1:] or [*HUB_FILES, *EXPORTED]:
        print(model_name, path(model_name))
