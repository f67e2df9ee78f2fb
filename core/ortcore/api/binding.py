"""IOBinding: inputs and outputs that stay on a device, or in the caller's own buffers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, cast

import numpy as np

from ortcore.api.devices import OrtDevice
from ortcore.api.errors import BoundRunFailed, Misuse
from ortcore.api.memories import HOST_MEMORY, device_named, memory_of
from ortcore.api.open_session import OpenSession
from ortcore.api.options import RunOptions
from ortcore.api.values import OrtValue, value_at
from ortcore.api.vectors import OrtValueVector
from ortcore.contract.errors import InvalidArgument, OrtcoreError
from ortcore.contract.memory import HOST, Device, Memory, Transfers
from ortcore.contract.types import Value
from ortcore.runtime.engine import Engine
from ortcore.runtime.ownership import host_arrays, overlapping, owned


class _Session(Protocol):
    _sess: OpenSession


class IOBinding:
    """Serves one thread at a time. Memory given by its address must outlive the runs."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # Where each output goes: into a tensor, or to a new one in a device's memory.
        self._targets: dict[str, OrtValue | Memory] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        model = self._session._sess.engine.interface
        valid = [port.name for port in (*model.inputs, *model.overridable)]
        if name not in valid:
            raise Misuse(f"Invalid input name: {name}. The model's inputs are {valid}.")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_named(device_type, device_id)
        self.bind_cpu_input(name, self._at_address(name, device, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output on that device."""
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name] = self._memory(device)
            self._results[name] = OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` must be given with `buffer_ptr`.")
        else:
            target = self._at_address(name, device, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, target)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = self._results[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Wait for the devices, and so for whoever is still writing the inputs on any stream."""
        for memory in self._device_memories(self._inputs.values()):
            memory.synchronize_device()

    def synchronize_outputs(self) -> None:
        for memory in self._device_memories(self._results.values()):
            memory.synchronize_device()

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were first bound."""
        return list(self._results.values())

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Value]:
        values = self._results.values()
        on_host = [Transfers(_devices([v])).move(v._value, HOST) for v in values]
        return owned(on_host, [value._value for value in values])

    def _device_memories(self, values: Any) -> Iterable[Memory]:
        """One memory for each device that the session or one of the `values` uses."""
        session_memories = self._session._sess.engine.transfers.memories.values()
        return Transfers([*session_memories, *_devices(values)]).memories.values()

    def _memory(self, device: Device) -> Memory:
        return self._session._sess.engine.transfers.memories.get(device) or memory_of(device)

    def _at_address(
        self, name: str, device: Device, element_type: Any, shape: Sequence[int], address: int
    ) -> OrtValue:
        return value_at(repr(name), self._memory(device), element_type, shape, address)

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise Misuse("At least one output should be requested: call bind_output.")
        opened = self._session._sess
        given = {name: t for name, t in self._targets.items() if isinstance(t, OrtValue)}
        run = opened.run_context(run_options)
        run.buffers = {name: target._tensor() for name, target in given.items()}
        try:
            inputs, outputs = opened.engine.execute(list(self._targets), self._inputs, run)
        except InvalidArgument as error:
            raise Misuse(str(error)) from error
        except OrtcoreError as error:
            raise BoundRunFailed(str(error)) from error
        computed = zip(self._targets, outputs)
        pending = {n: v for n, v in computed if n not in given or v is not run.buffers[n]}
        self._deliver(opened.engine, inputs, pending, {n: given[n] for n in pending if n in given})
        for memory in self._device_memories(self._results.values()):
            memory.synchronize()

    def _deliver(
        self,
        engine: Engine,
        inputs: Sequence[Value],
        outputs: dict[str, Value],
        given: Mapping[str, OrtValue],
    ) -> None:
        """Copy outputs into their `given` buffers, and make the others the caller's own."""
        for name, target in given.items():
            _check_fit(name, outputs[name], target)
        # An output may be a view of an input whose buffer another output is about to overwrite.
        is_overwritten = _overlap(inputs, given.values())
        memories = {
            name: given[name]._memory if name in given else cast(Memory, self._targets[name])
            for name in outputs
            if is_overwritten or name not in given
        }
        taken = [*inputs, *(t._value for t in self._targets.values() if isinstance(t, OrtValue))]
        outputs |= _own_copies(engine.transfers, outputs, memories, taken)
        types = {port.name: port.type for port in engine.interface.outputs}
        for name, value in outputs.items():
            if name in given:
                memory = given[name]._memory
                source = value if memory.holds(value) else engine.transfers.move(value, HOST)
                memory.copy_into(given[name]._value, source)
            else:
                on_device = hasattr(value, "shape") and memories[name].holds(value)
                memory = memories[name] if on_device else HOST_MEMORY
                self._results[name] = OrtValue(value, memory, types[name])


class SessionIOBinding(IOBinding):
    """ONNX Runtime's lower layer, which is made from `session._sess` and takes OrtDevices."""

    def __init__(self, session: OpenSession) -> None:
        super().__init__(SimpleNamespace(_sess=session))

    def bind_input(self, name: str, source: Any, *tensor: Any) -> None:
        """Takes an array, or a device, an element type, a shape and an address."""
        if isinstance(source, OrtDevice):
            super().bind_input(name, source._device.kind, source.device_id(), *tensor)
        else:
            self.bind_cpu_input(name, source)

    def bind_output(self, name: str, device: OrtDevice, *tensor: Any) -> None:  # type: ignore[override]
        super().bind_output(name, device._device.kind, device.device_id(), *tensor)

    def get_outputs(self) -> OrtValueVector:
        return self.get_outputs_as_ortvaluevector()


def _devices(values: Any) -> list[Memory]:
    return [v._memory for v in values if isinstance(v, OrtValue) and v._memory.device != HOST]


def _check_fit(name: str, output: Value, target: OrtValue) -> None:
    tensor = target._tensor()
    if not hasattr(output, "shape"):
        raise Misuse(f"Output {name!r} is not a tensor, so it cannot be bound to a buffer.")
    if (tuple(output.shape), output.dtype) != (tuple(tensor.shape), tensor.dtype):
        raise Misuse(
            f"Output {name!r} has shape {list(output.shape)} and type {output.dtype}, but is bound "
            f"to a buffer of shape {list(tensor.shape)} and type {tensor.dtype}."
        )
    if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
        raise Misuse(f"Output {name!r} is bound to a read-only array.")


def _overlap(inputs: Sequence[Value], targets: Collection[OrtValue]) -> bool:
    """Whether the bound outputs on a device that has inputs overlap those or one another."""
    for device, memory in {target._memory.device: target._memory for target in targets}.items():
        buffers = dict(enumerate(t._value for t in targets if t._memory.device == device))
        read = list(host_arrays(inputs) if device == HOST else filter(memory.holds, inputs))
        if read and overlapping(buffers, read, None if device == HOST else memory):
            return True
    return False


def _own_copies(
    transfers: Transfers,
    values: Mapping[str, Value],
    memories: Mapping[str, Memory],
    taken: Sequence[Value],
) -> dict[str, Value]:
    """The values that have `memories`, in those, and sharing nothing with the `taken` values."""
    on_host, on_devices = {}, {}
    for name, memory in memories.items():
        value = values[name]
        # Only tensors of numbers leave the host.
        if memory.device == HOST or not hasattr(value, "shape") or value.dtype.hasobject:
            on_host[name] = transfers.move(value, HOST)
        elif memory.holds(value):
            on_devices[name] = memory.copy(value)
        else:
            on_devices[name] = memory.upload(np.asarray(transfers.move(value, HOST), order="C"))
    return on_devices | dict(zip(on_host, owned(list(on_host.values()), taken)))
