"""A training step beside PyTorch's: `python -m benchmarks.training [WORKLOAD...]`.

Needs the `export` dependency group. Each runtime has a process of its own, and they take turns.
`--losses` compares the losses of examples/fine_tune.py's 50 batches with PyTorch's instead.
"""

import argparse
import contextlib
import importlib
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import models, turns

# The model, the batch, and the tokens or the side of an image.
WORKLOADS = {
    "minilm": ("minilm", 8, 32),
    "minilm-1x32": ("minilm", 1, 32),
    "minilm-16x128": ("minilm", 16, 128),
    "distilgpt2": ("distilgpt2", 4, 64),
    "resnet18": ("resnet18", 8, 224),
}
ORTCORE, PEER, TORCH, FUSED = "ortcore", "ONNX Runtime 1.19", "PyTorch", "PyTorch, fused AdamW"
CLASSES, RATE = 4, 1e-4


def random_batch(name, rows, length):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, CLASSES, rows)
    if name == "resnet18":
        return [rng.standard_normal((rows, 3, length, length), np.float32), labels]
    inputs = list(models.feed(name, rows, length).values())
    return [*inputs, np.roll(inputs[0], -1, axis=1) if name == "distilgpt2" else labels]


def torch_model(name):
    """Its parameters, and the function from inputs to logits. Dropout is off, as in the exports."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "resnet18":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": CLASSES}
        config = transformers.ResNetConfig(layer_type="basic", **sizes)
        model = transformers.ResNetForImageClassification(config).train()
        return model, lambda pixels: model(pixels).logits
    if name == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained(models.EXPORTED[name])
        return model, lambda ids, mask: model(ids, attention_mask=mask, use_cache=False).logits
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False)
    model.head = torch.nn.Linear(model.config.hidden_size, CLASSES)

    def logits(ids, mask, types):
        tokens = model(ids, attention_mask=mask, token_type_ids=types).last_hidden_state
        return model.head((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    return model, logits


def write_model(_, name, folder):
    """`model.onnx`, and in `head.npy` the weights of MiniLM's new layer."""
    import onnx

    if name == "minilm":
        from examples.fine_tune import classifier

        model = classifier(CLASSES)
        np.save(folder / "head.npy", onnx.numpy_helper.to_array(model.graph.initializer[-2]))
        onnx.save(model, folder / "model.onnx")
    elif name == "distilgpt2":
        onnx.save(onnx.load(models.path(name)), folder / "model.onnx")
    else:
        import torch

        torch.onnx.export(
            torch_model(name)[0],
            (torch.zeros(2, 3, 224, 224),),
            folder / "model.onnx",
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_axes={"pixels": [0], "logits": [0]},
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            dynamo=False,
        )


def training_package(runtime, peer_folder):
    if runtime == PEER:
        sys.path.insert(0, str(peer_folder))
    package = "onnxruntime" if runtime == PEER else "ortcore"
    names = "artifacts", "api", "onnxblock"
    return [importlib.import_module(f"{package}.training.{name}") for name in names]


def write_artifacts(_, runtime, folder, peer_folder):
    """ortcore's AdamW is set to PyTorch's defaults."""
    artifacts, _, onnxblock = training_package(runtime, peer_folder)
    import onnx

    model = onnx.load(folder / "model.onnx")
    if runtime == PEER:  # Its loss needs opset 12.
        model = onnx.version_converter.convert_version(
            model, max(model.opset_import[0].version, 17)
        )
    floats = [t.name for t in model.graph.initializer if t.data_type == t.FLOAT and t.dims]
    statistics = [name for name in floats if ".running_" in name]
    mode = {} if runtime == PEER else {"adam_mode": 0}
    artifacts.generate_artifacts(
        model,
        requires_grad=[name for name in floats if name not in statistics],
        frozen_params=statistics,
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.01, **mode),
        artifact_directory=folder,
        prefix=runtime,
    )


def open_artifacts(state, runtime, folder, peer_folder):
    _, api, _ = training_package(runtime, peer_folder)
    checkpoint = api.CheckpointState.load_checkpoint(folder / f"{runtime}checkpoint")
    module = api.Module(folder / f"{runtime}training_model.onnx", checkpoint)
    optimizer = api.Optimizer(folder / f"{runtime}optimizer_model.onnx", module)
    optimizer.set_learning_rate(RATE)

    def step(*batch):
        loss = module(*batch)
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    state["step"] = step


def open_torch(state, name, folder, is_fused):
    import torch

    model, logits = torch_model(name)
    if name == "minilm":
        model.head.weight.data = torch.from_numpy(np.load(folder / "head.npy"))
        model.head.bias.data.zero_()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=is_fused or None)

    def step(*batch):
        *inputs, labels = map(torch.from_numpy, batch)
        loss = torch.nn.functional.cross_entropy(logits(*inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    state["step"] = step


def take_steps(state, batches):
    return [state["step"](*batch) for batch in batches]


def time_steps(state, batch, seconds):
    return turns.time_calls(lambda: state["step"](*batch), seconds)


def peak_bytes(_):
    return turns.peak_bytes()


def example_batches(_):
    from examples.fine_tune import batches

    return batches()


@contextlib.contextmanager
def opened(name, runtimes, peer_folder):
    """Each runtime's process. Artifacts are written elsewhere, as a user does once beforehand."""
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder, calls = Path(temporary), {}
        with turns.process() as call:
            call(write_model, name, folder)
        for runtime in runtimes:
            calls[runtime] = stack.enter_context(turns.process())
            if runtime in (TORCH, FUSED):
                calls[runtime](open_torch, name, folder, runtime == FUSED)
                continue
            with turns.process() as call:
                call(write_artifacts, runtime, folder, peer_folder)
            calls[runtime](open_artifacts, runtime, folder, peer_folder)
        yield calls


def race(label, runtimes, peer_folder):
    name, rows, length = WORKLOADS[label]
    batch = random_batch(name, rows, length)
    with opened(name, runtimes, peer_folder) as calls:
        losses = {runtime: call(take_steps, [batch] * 2) for runtime, call in calls.items()}
        times = turns.take_turns(calls, time_steps, batch, 0.6, turns=4)
        for runtime, call in calls.items():
            print(
                f"{label:14} {runtime:21} {1e3 * times[runtime]:7.0f} ms "
                f"({times[runtime] / times[TORCH]:.2f} of PyTorch's) "
                f"{call(peak_bytes) / 2**20:6.0f} MiB, second loss {losses[runtime][1]:.5f}",
                flush=True,
            )


def compare_losses():
    with turns.process() as call:
        batches = call(example_batches)
    with opened("minilm", [ORTCORE, TORCH], None) as calls:
        ours, theirs = (np.array(call(take_steps, batches)) for call in calls.values())
    print(f"PyTorch's loss falls from {theirs[0]:.4f} to {theirs[-1]:.4f} in {len(theirs)} steps.")
    print(f"ortcore's differs by at most {abs(ours - theirs).max():.1e}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--losses", action="store_true")
    parser.add_argument("--fused", action="store_true", help="also PyTorch with its fused AdamW")
    parser.add_argument(
        "--peer",
        metavar="FOLDER",
        help="also ONNX Runtime, after: pip install --no-deps --target FOLDER "
        "onnxruntime-training-cpu==1.19.2 onnx==1.16.2 cerberus h5py",
    )
    arguments = parser.parse_args()
    print(turns.machine())
    if arguments.losses:
        return compare_losses()
    runtimes = [ORTCORE, TORCH, *[FUSED] * arguments.fused, *[PEER] * bool(arguments.peer)]
    for label in arguments.workloads or WORKLOADS:
        race(label, runtimes, arguments.peer)


if __name__ == "__main__":
    main()
