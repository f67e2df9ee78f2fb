"""Fine-tune MiniLM to route support requests, and export it: `python fine_tune.py [FOLDER]`."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

import ortcore
from ortcore.training import api, artifacts, onnxblock

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
STEPS, BATCH, WIDTH = 50, 8, 384
# Model-written. The last two of each topic are held out.
REQUESTS = {
    "billing": [
        "I was charged twice this month.",
        "Can I get a refund for the unused weeks?",
        "The invoice shows the wrong tax number.",
        "Why has the price of my plan gone up?",
        "My card was declined at the checkout.",
        "Please send me a receipt for last year.",
        "The discount code took nothing off the total.",
        "How do I switch to paying by bank transfer?",
        "There is a fee on my statement that I do not recognise.",
        "When will I get my money back?",
    ],
    "delivery": [
        "My parcel has not arrived yet.",
        "The courier left the box at the wrong house.",
        "Can you ship this order to Norway?",
        "The tracking page has not changed for a week.",
        "I would like it sent to my office instead.",
        "The package was torn open when it came.",
        "Nobody will be home on Tuesday to sign for it.",
        "Only one of the three items turned up.",
        "How long does it take to get to the islands?",
        "The driver never rang the bell.",
    ],
    "account": [
        "I have forgotten my password.",
        "How do I change the email address that I sign in with?",
        "Please delete my profile and all my data.",
        "The verification code never reaches my phone.",
        "I am locked out after too many attempts.",
        "Somebody else seems to have logged in as me.",
        "Can two people share one username?",
        "I want to turn on two-factor authentication.",
        "My surname is misspelt in the settings.",
        "The site signs me out every few minutes.",
    ],
    "fault": [
        "The app crashes as soon as it opens.",
        "The screen flickers and then goes black.",
        "The battery no longer holds a charge.",
        "There is no sound from the left speaker.",
        "It freezes whenever I upload a photo.",
        "The last update broke the search button.",
        "The device gets very hot and restarts.",
        "Bluetooth drops the connection all the time.",
        "It makes a grinding noise when switched on.",
        "Videos stutter and the picture is green.",
    ],
}
HELD_OUT = 2


def classifier(classes: int) -> onnx.ModelProto:
    """MiniLM, the mean of each sentence's tokens, and a new linear layer."""
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    graph = model.graph
    head = np.random.default_rng(0).normal(0, 0.02, (classes, WIDTH))
    for name, array in {"head.weight": head, "head.bias": np.zeros(classes)}.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    pooling = [
        make_node("Cast", ["attention_mask"], ["mask"], to=onnx.TensorProto.FLOAT),
        make_node("Unsqueeze", ["mask"], ["column"], axes=[2]),
        make_node("Mul", [graph.output[0].name, "column"], ["tokens"]),
        make_node("ReduceSum", ["tokens"], ["total"], axes=[1], keepdims=0),
        make_node("ReduceSum", ["mask"], ["length"], axes=[1]),
        make_node("Div", ["total", "length"], ["sentence"]),
        make_node("Gemm", ["sentence", "head.weight", "head.bias"], ["logits"], transB=1),
    ]
    graph.node.extend(pooling)
    logits = onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [None, classes])
    graph.output[0].CopyFrom(logits)
    return model


def dataset(part: slice) -> list[np.ndarray]:
    """The model's three inputs and the labels, for this part of each topic's requests."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    pairs = [(text, n) for n, texts in enumerate(REQUESTS.values()) for text in texts[part]]
    encodings = tokenizer.encode_batch([text for text, _ in pairs])
    columns = zip(*((e.ids, e.attention_mask, e.type_ids) for e in encodings))
    return [np.array(column, np.int64) for column in (*columns, [label for _, label in pairs])]


def batches() -> list[list[np.ndarray]]:
    columns, rng = dataset(slice(-HELD_OUT)), np.random.default_rng(0)
    choices = (rng.choice(len(columns[0]), BATCH, replace=False) for _ in range(STEPS))
    return [[column[rows] for column in columns] for rows in choices]


def main(folder: Path) -> None:
    model = classifier(len(REQUESTS))
    artifacts.generate_artifacts(
        model,
        requires_grad=[
            t.name for t in model.graph.initializer if t.data_type == t.FLOAT and t.dims
        ],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=onnxblock.optim.AdamW(weight_decay=0.01),
        artifact_directory=folder,
        additional_output_names=["logits"],
    )
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    scheduler = api.LinearLRScheduler(optimizer, 5, STEPS, 2e-4)
    for step, batch in enumerate(batches()):
        loss, _ = module(*batch)
        optimizer.step()
        scheduler.step()
        module.lazy_reset_grad()
        if step % 10 == 0 or step == STEPS - 1:
            print(f"step {step + 1:2}: loss {loss:.4f}")

    *inputs, labels = dataset(slice(-HELD_OUT, None))
    _, logits = module.eval()(*inputs, labels)
    print(
        f"{np.sum(logits.argmax(axis=1) == labels)} of {len(labels)} held-out requests are right."
    )

    module.export_model_for_inferencing(exported := folder / "classifier.onnx", ["logits"])
    feed = dict(zip(module.input_names(), inputs))
    runtimes = [ortcore]
    try:
        runtimes.append(__import__("onnxruntime"))
    except ImportError:
        print("ONNX Runtime is not installed, so only ortcore runs the export.")
    for runtime in runtimes:
        (found,) = runtime.InferenceSession(exported).run(None, feed)
        print(f"{exported} on {runtime.__name__} differs by {abs(found - logits).max():.0e}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "fine_tuned"))
