"""What a model's inputs and outputs are for. It is kept in the model's metadata, as JSON."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

import onnx

from ortcore.errors import InvalidGraph
from ortcore.frontend import parse

Role: TypeAlias = Literal["training", "eval", "optimizer"]

KEY, VERSION = "ortcore.training", 1
# The optimizer model's inputs: a float32, and the int64 number of this step, from 1.
LEARNING_RATE, STEP = "ortcore.learning_rate", "ortcore.step"
# Inputs of a training model that draws random numbers: uint32[draws, 2], and two int64 scalars
# that give the rows of this call and the place of its first within the whole batch.
KEYS, ROWS, FIRST_ROW = "ortcore.keys", "ortcore.rows", "ortcore.first_row"

REGENERATE = (
    "Call ortcore.training.artifacts.generate_artifacts on the original model. To keep weights "
    "that ONNX Runtime has trained, first write them into it with its export_model_for_inferencing."
)
_OF_ONNX_RUNTIME = {"InPlaceAccumulatorV2", "AdamWOptimizer", "SGDOptimizerV2"}


def gradient_name(parameter: str) -> str:
    return f"{parameter}_grad"


@dataclass(frozen=True, kw_only=True)
class Layout:
    role: Role
    # Those that the user feeds and gets, in order. The first output is the loss.
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    # In the model's order. A frozen parameter is an input too, unless it is a constant.
    parameters: list[str] = field(default_factory=list)
    trainable: list[str] = field(default_factory=list)
    # The optimizer's own inputs, each with the parameter that it is shaped like.
    moments: dict[str, str] = field(default_factory=dict)
    # For each input that a call changes, the output that is its next value.
    updates: dict[str, str] = field(default_factory=dict)
    # The rows of `KEYS`.
    draws: int = 0
    # Outputs that count the terms that each mean in the loss is taken over.
    counts: list[str] = field(default_factory=list)

    def attach(self, model: onnx.ModelProto) -> None:
        detach(model)
        model.metadata_props.add(key=KEY, value=json.dumps({"version": VERSION, **asdict(self)}))


def detach(model: onnx.ModelProto) -> None:
    onnx.helper.set_model_props(
        model, {p.key: p.value for p in model.metadata_props if p.key != KEY}
    )


@dataclass(frozen=True)
class Artifact:
    """A model's file, as `generate_artifacts` wrote it."""

    path: str
    layout: Layout
    # The declared inputs, by name.
    ports: dict[str, onnx.ValueInfoProto]

    @classmethod
    def read(cls, uri: str | os.PathLike[str], role: Role) -> "Artifact":
        model, _ = parse(os.fspath(uri))
        layout = _layout_of(model, f"The {role} model {os.fspath(uri)!r}")
        if layout.role != role:
            raise InvalidGraph(
                f"{os.fspath(uri)!r} is the {layout.role} model, not the {role} one."
            )
        ports = {value.name: value for value in onnx.GraphProto(input=model.graph.input).input}
        return cls(os.path.abspath(uri), layout, ports)

    def model(self) -> onnx.ModelProto:
        if self.read(self.path, self.layout.role) != self:
            raise InvalidGraph(f"{self.path!r} has been replaced since the module was made.")
        return onnx.load(self.path, "protobuf")


def _layout_of(model: onnx.ModelProto, subject: str) -> Layout:
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
    if text is None:
        if any(node.op_type in _OF_ONNX_RUNTIME for node in model.graph.node):
            cause = "is ONNX Runtime's own, and uses its private operators"
        else:
            cause = "was not written by ortcore's generate_artifacts"
        raise InvalidGraph(f"{subject} {cause}. {REGENERATE}")
    try:
        fields = json.loads(text)
        if (version := fields.pop("version")) > VERSION:
            raise InvalidGraph(
                f"{subject} has format version {version}, and this ortcore reads up to {VERSION}. "
                "Upgrade ortcore, or generate the artifacts again."
            )
        return Layout(**fields)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InvalidGraph(f"{subject} is damaged. Generate the artifacts again.") from None
