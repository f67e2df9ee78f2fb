"""The protocol's operations, whichever way they arrive. Answers are dicts, as in its JSON."""

import importlib.metadata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ortcore.frontend import Array
from ortcore_serve.access import Guard
from ortcore_serve.calls import Call, Ledger
from ortcore_serve.errors import RequestError, TooLarge, quoted
from ortcore_serve.models.repository import Repository
from ortcore_serve.models.version import ModelVersion
from ortcore_serve.tensors import memory_of, top_classes

_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration"),
    *("model_repository", "statistics"),
)


@dataclass(slots=True)
class Request:
    id: str
    feed: dict[str, Array]
    # The outputs wanted, each with a count of top classes, or 0 for the tensor. Empty means all.
    outputs: dict[str, int]
    # Microseconds that it may wait in the queue, or 0 for no limit.
    timeout: int


@dataclass(slots=True)
class Response:
    # The model's name and version, and the request's id if it had one.
    heading: dict[str, str]
    outputs: dict[str, Array]
    size: int


class Service:
    def __init__(self, repository: Repository, ledger: Ledger, guard: Guard) -> None:
        self.repository = repository
        self.ledger = ledger
        self.guard = guard
        self.options = ledger.options
        self._version = importlib.metadata.version("ortcore")

    def admit(self, call: Call, name: str, number: str) -> ModelVersion:
        """The model, if it has room. Ask before decoding too, so that a refusal costs little."""
        version = self.repository.find(name, number)
        call.statistics = version.statistics
        call.fields["model"], call.fields["version"] = version.name, version.number
        version.scheduler.check_room()
        return version

    async def infer(self, call: Call, name: str, number: str, request: Request) -> Response:
        call.name(request.id)
        size = sum(map(memory_of, request.feed.values()))
        call.hold(size)
        # Nothing is awaited from here to `submit`, so the version cannot be retired in between.
        version = self.admit(call, name, number)
        version.signature.check(request.feed, request.outputs)
        results = await version.scheduler.submit(request.feed, size, request.timeout)
        if isinstance(results, RequestError):
            raise type(results)(str(results), results.detail)
        outputs = {name: results[name] for name in request.outputs} or results
        size = sum(map(memory_of, outputs.values()))
        if size > self.options.max_response_bytes:
            raise TooLarge(f"The outputs take more than {self.options.max_response_bytes} bytes.")
        call.hold_accepted(size)
        if any(request.outputs.values()):
            outputs = await call.convert(size, self._classified, outputs, request.outputs)
        heading = {"model_name": version.name, "model_version": version.number}
        if request.id:
            heading["id"] = request.id
        return Response(heading, outputs, size)

    def _classified(self, outputs: dict[str, Array], counts: dict[str, int]) -> dict[str, Array]:
        if sum(outputs[name].size for name in counts if counts[name]) > self.options.max_objects:
            raise TooLarge(f"At most {self.options.max_objects} scores can be classified.")
        return {
            name: top_classes(array, counts[name]) if counts[name] else array
            for name, array in outputs.items()
        }

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "ortcore", "version": self._version, "extensions": list(_EXTENSIONS)}

    def model_ready(self, name: str, number: str) -> bool:
        try:
            return self.repository.find(name, number).is_ready
        except RequestError:
            return False

    def model_metadata(self, name: str, number: str) -> dict[str, Any]:
        version = self.repository.find(name, number)
        return {
            "name": name,
            "versions": [each.number for each in self.repository.versions(name)],
            "platform": "onnx_onnxv1",
            "inputs": [spec.metadata() for spec in version.signature.inputs.values()],
            "outputs": [spec.metadata() for spec in version.signature.outputs.values()],
        }

    def model_config(self, name: str, number: str) -> dict[str, Any]:
        version = self.repository.find(name, number)
        inputs = version.signature.inputs.values()
        return {
            "name": name,
            "platform": "onnx_onnxv1",
            "backend": "ortcore",
            "version_policy": {"latest": {"num_versions": self.options.keep_versions}},
            # To Triton's clients, 0 means that `dims` is the whole shape and any size is taken.
            "max_batch_size": 0,
            "input": [{**spec.config(), "optional": spec.is_optional} for spec in inputs],
            "output": [spec.config() for spec in version.signature.outputs.values()],
            "parameters": {"batching": {"string_value": version.batching}},
        }

    def model_statistics(self, name: str, number: str) -> dict[str, Any]:
        """With no name, those of every model."""
        named = self.repository.find(name, number) if name or number else None
        versions = [named] if named and number else self.repository.versions(name)
        return {
            "model_stats": [
                {"name": each.name, "version": each.number, **each.statistics.to_dict()}
                for each in versions
            ]
        }

    async def load(self, name: str, parameters: Collection[str]) -> None:
        for key in parameters:
            raise RequestError(
                f"The parameter {quoted(key)} is refused: a model is loaded as it lies in the "
                "repository, and a request can bring no file or configuration."
            )
        await self.repository.load(name)


def check_no_shared_memory(parameters: Collection[str]) -> None:
    if "shared_memory_region" in parameters:
        raise RequestError("The server has no shared memory. Send tensors within the messages.")
