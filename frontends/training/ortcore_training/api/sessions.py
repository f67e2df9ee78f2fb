"""Sessions whose large inputs and outputs are the run's own tensors, through I/O binding."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortcore import InferenceSession, OrtValue, SessionOptions
from ortcore.frontend import HOST, Device, Misuse, Source, catalog, requests_from, why_unavailable


@dataclass(frozen=True)
class Place:
    """Where a run keeps its tensors, and how it opens its sessions."""

    device: Device
    providers: Sequence[Any] | None
    options: SessionOptions | None

    @classmethod
    def of(
        cls, device: str | None, providers: Sequence[Any] | None, options: SessionOptions | None
    ) -> "Place":
        """The device and the providers each follow from the other, if it is left out."""
        found = _device_of(providers) if device is None else _named_device(device)
        if not providers and found != HOST and not (options and options.has_providers()):
            providers = _providers_on(found)
        return cls(found, providers, copy.copy(options))

    def open(self, model: Source) -> InferenceSession:
        return InferenceSession(model, self.options, self.providers)


def _named_device(name: str) -> Device:
    kind, _, number = name.lower().partition(":")
    if not (number or "0").isdecimal():
        raise Misuse(f"A device is named as in 'cpu', 'cuda' or 'cuda:1', not {name!r}.")
    return HOST if kind == HOST.kind else Device(kind, int(number or 0))


def _device_of(providers: Sequence[Any] | None) -> Device:
    """The first provider's, if it has memory of its own, which is named after its plugin."""
    for request in requests_from(providers)[:1] if providers else ():
        kind = catalog().providers.get(request.name)
        if kind and not why_unavailable(kind):
            device = Device(catalog().plugins[kind.name], int(request.options.get("device_id", 0)))
            if kind.memory_for(device):
                return device
    return HOST


def _providers_on(device: Device) -> list[Any]:
    """There may be none, which the first tensor that goes there then reports."""
    options = {"device_id": device.id} if device.id else {}
    kinds = (kind for kind in catalog().providers.values() if not why_unavailable(kind))
    return [(kind.name, options) for kind in kinds if kind.memory_for(device)][:1]


class BoundCall:
    """Calls of a session on the same `inputs`, which leave their results in the same `buffers`.

    Args:
        returned: the outputs that a call gives, on the host.
    """

    def __init__(
        self,
        session: InferenceSession,
        inputs: Mapping[str, OrtValue],
        buffers: Mapping[str, OrtValue],
        returned: Sequence[str] = (),
    ) -> None:
        self._session, self._binding, self._returned = session, session.io_binding(), returned
        for name, value in inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        # A provider may write straight into the buffers only if one partition computes them all.
        parts = (set(part.outputs) for part in session.explain().partitions if not part.scope)
        sizes = {name: buffer.tensor_size_in_bytes() for name, buffer in buffers.items()}
        direct = max(parts, key=lambda names: sum(sizes.get(n, 0) for n in names), default=set())
        self._copied = {name: buffer for name, buffer in buffers.items() if name not in direct}
        self._names = list(dict.fromkeys([*returned, *buffers]))
        for name in self._names:
            if name in self._copied:
                self._binding.bind_output(name, *buffers[name]._memory.device)
            elif name in buffers:
                self._binding.bind_ortvalue_output(name, buffers[name])
            else:
                self._binding.bind_output(name)

    def __call__(self, feed: Mapping[str, Any]) -> list[OrtValue]:
        for name, value in feed.items():
            self._binding.bind_cpu_input(name, value)
        self._session.run_with_iobinding(self._binding)
        results = dict(zip(self._names, self._binding.get_outputs()))
        for name, buffer in self._copied.items():
            buffer.update_inplace(results[name])
        return [results[name] for name in self._returned]
