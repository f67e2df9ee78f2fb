"""Partitions that were compiled earlier and come back as EPContext nodes."""

from collections.abc import Sequence

import onnx_ir as ir

from ortcore.plugin import (
    Array,
    Compiled,
    CompileError,
    Context,
    Executable,
    InvalidArgument,
    RunContext,
    describe,
)
from ortcore_openvino import sdk
from ortcore_openvino.device import Target
from ortcore_openvino.running.caller import Alarm, Caller
from ortcore_openvino.running.compiled import FORMAT_VERSION
from ortcore_openvino.running.profile import PROVIDER_NAME
from ortcore_openvino.running.store import load

_MEANINGS = {
    "plugin_format": "plugin format",
    "ep_sdk_version": "OpenVINO",
    "device_type": "device",
    "hardware_architecture": "hardware",
    "precision": "precision",
}


def saved_attributes(target: Target) -> dict[str, str | int]:
    """All that must be the same where the compiled model is loaded."""
    version, *hardware = target.identity()
    values = FORMAT_VERSION, version, target.name, " ".join(hardware), target.precision
    return dict(zip(_MEANINGS, values))


def why_unusable(saved: Compiled, target: Target) -> str | None:
    """Why the saved work cannot run here, if it cannot."""
    if (source := saved.attributes.get("source")) != PROVIDER_NAME:
        return f"it was compiled by {source}"
    if "plugin_format" not in saved.attributes:
        return "it was compiled by ONNX Runtime's OpenVINO provider, whose format is its own"
    for name, here in saved_attributes(target).items():
        if (there := saved.attributes.get(name)) != here:
            return f"it was compiled for {_MEANINGS[name]} {there}, and this session has {here}"
    return None


class SavedExecutable(Executable):
    """Has no graph to fall back on, so a call that fails a check is an error."""

    def __init__(self, target: Target, context: Context, node: ir.Node, saved: Compiled) -> None:
        try:
            compiled = load(saved.data, target, context)
        except (ValueError, RuntimeError) as error:
            raise CompileError(f"its model cannot be loaded: {sdk.brief(error)}", [node]) from None
        self._caller = Caller(compiled, profiling=context.profiling)
        self._subject = describe(node)
        self.notes = compiled.manifest.notes

    def __call__(self, inputs: Sequence[Array], run: RunContext) -> Sequence[Array]:
        try:
            return self._caller(inputs, run)
        except Alarm as alarm:
            raise InvalidArgument(f"{self._subject} cannot run this call: {alarm}.") from None

    def close(self) -> None:
        del self._caller
