"""A generated test: nodes and their inputs, and the model made of them."""

from dataclasses import dataclass, field

import numpy as np
import onnx

from ortcore.testing import make_model

ORT, REFERENCE = "onnxruntime", "onnx.reference"
NODE_NAME = "subject"


def _in_any_layout(array, random):
    """The same values, sometimes stored backwards or by columns."""
    layout = random.integers(8) if array.ndim else None
    if layout == 0:
        return np.flip(np.flip(array).copy())
    return np.asfortranarray(array) if layout == 1 else array


@dataclass
class Case:
    nodes: list[onnx.NodeProto]
    inputs: dict[str, np.ndarray]
    outputs: list[str]
    opsets: dict[str, int]
    # Inputs that must be initializers. Any other may become one by chance.
    constants: set[str] = field(default_factory=set)
    # Scales the float tolerance of each output's type; 0 asks for equality.
    slack: float = 1.0
    # The inputs break the operator's rules, so the run must fail and name NODE_NAME.
    invalid: bool = False
    # Oracles that contradict the specification on this case, and how.
    distrusted: dict[str, str] = field(default_factory=dict)

    def distrust(self, oracle, reason, when=True):
        if when:
            self.distrusted[oracle] = reason
        return self

    def build(self, random):
        """The model and its feed. Each input is a constant, or has a static or dynamic shape."""
        share_constant = random.choice([0.0, 0.0, 0.5, 1.0], p=[0.3, 0.3, 0.35, 0.05])
        share_dynamic = random.choice([0.0, 0.5, 1.0])
        constants, feed, declared = {}, {}, {}
        for position, (name, array) in enumerate(self.inputs.items()):
            chance = share_constant if position or share_constant == 1 else 0
            if name in self.constants or random.random() < chance:
                constants[name] = array
                continue
            feed[name] = _in_any_layout(array, random)
            shape = [None if random.random() < share_dynamic else size for size in array.shape]
            declared[name] = (array.dtype, shape)
        model = make_model(
            self.nodes,
            declared,
            self.outputs,
            constants,
            opset=self.opsets[""],
            domains=self.opsets,
        )
        return model, feed

    def __str__(self):
        with np.printoptions(threshold=60, linewidth=160):
            lines = [f"opsets {self.opsets}", *map(onnx.printer.to_text, self.nodes)]
            lines += [
                f"{name}: {array.dtype}{list(array.shape)} = {array.ravel()}"
                for name, array in self.inputs.items()
            ]
        return "\n".join(line.strip() for line in lines)
