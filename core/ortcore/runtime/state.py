"""Outputs that come back as the next call's inputs: `session.stateful`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from ortcore.contract.errors import Fail, InvalidArgument
from ortcore.contract.memory import HOST, Transfers
from ortcore.contract.plan import Interface
from ortcore.contract.types import Value
from ortcore.runtime.feeds import FeedChecker, Located, unknown_name
from ortcore.runtime.ownership import host_arrays, overlapping, owned


class State(ABC):
    """Keeps the carried outputs on the device that computed them. Serves one thread at a time.

    Args:
        carry: for each output to keep, the input that it becomes.
    """

    def __init__(self, interface: Interface, carry: Mapping[str, str]) -> None:
        _check_carry(interface, carry)
        self.carry: Mapping[str, str] = MappingProxyType(dict(carry))
        self._checker = FeedChecker(interface)
        self._uncarried = [port.name for port in interface.outputs if port.name not in carry]
        # By input name. None once the state is closed.
        self._values: dict[str, Value] | None = {}

    @abstractmethod
    def _transfers(self) -> Transfers:
        """The memories of the session's present providers."""

    @abstractmethod
    def _execute(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any
    ) -> tuple[Sequence[Value], Sequence[Value], Transfers]:
        """As `Engine.execute`, and the memories of the providers that ran the call."""

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Value]:
        """The named outputs, or all that are not carried. A failure leaves the state as it was.

        The first call feeds the carried inputs. A later one may feed one to replace it.
        """
        self._checker.output_positions(output_names or ())
        return self._run(list(output_names or self._uncarried), input_feed, run_options)

    def advance(self, input_feed: Mapping[str, Any], run_options: Any = None) -> None:
        """As `run`, for a call whose outputs are not needed, such as one on part of a prompt."""
        self._run([], input_feed, run_options)

    def _run(
        self, names: Sequence[str], input_feed: Mapping[str, Any], run_options: Any
    ) -> list[Value]:
        # `_values` is replaced and never changed, so a shallow copy of a state is a snapshot.
        if self._values is None:
            raise Fail("The state is closed.")
        transfers = self._transfers()
        fed = {name: _device_copy(value, transfers) for name, value in {**input_feed}.items()}
        feed = self._values | fed
        inputs, outputs, transfers = self._execute([*names, *self.carry], feed, run_options)

        kept = outputs[len(names) :]
        on_host = [transfers.move(value, HOST) for value in outputs[: len(names)]]
        results = owned(on_host, [*inputs, *kept])
        # The caller may go on to change what it fed and what it got.
        held = {id(value) for name, value in self._values.items() if name not in fed}
        exposed = [*results, *(value for value in inputs if id(value) not in held)]
        self._values = dict(zip(self.carry.values(), _unshared(kept, exposed, transfers)))
        return results

    def close(self) -> None:
        """Release the carried values."""
        self._values = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_carry(interface: Interface, carry: Mapping[str, str]) -> None:
    if not isinstance(carry, Mapping):
        raise TypeError(f"carry must be a dict from outputs to inputs, not {type(carry).__name__}.")
    outputs = {port.name: port for port in interface.outputs}
    inputs = {port.name: port for port in (*interface.inputs, *interface.overridable)}
    sources: dict[str, str] = {}
    for output, name in carry.items():
        if output not in outputs:
            raise unknown_name("output", output, outputs)
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        if sources.setdefault(name, output) != output:
            raise InvalidArgument(f"Both {sources[name]!r} and {output!r} are carried to {name!r}.")
        given, taken = outputs[output].type, inputs[name].type
        if given and taken not in (given, f"optional({given})") and given != f"optional({taken})":
            raise InvalidArgument(
                f"Output {output!r} is a {given}, so it cannot be carried to input {name!r}, "
                f"which is a {taken}."
            )


def _device_copy(value: Any, transfers: Transfers) -> Any:
    """A carried output may be a view of a fed device tensor, which the caller could change."""
    if isinstance(value, list):
        return [_device_copy(item, transfers) for item in value] if transfers.memories else value
    tensor = value._value if isinstance(value, Located) else value
    memory = transfers.memories.get(transfers.locate(tensor))
    return Located(memory.copy(tensor), memory) if memory else value


def _unshared(kept: Sequence[Value], exposed: Sequence[Value], transfers: Transfers) -> list[Value]:
    """The values to carry, sharing no memory with the `exposed` ones or with each other."""
    arrays = {at: value for at, value in enumerate(kept) if type(value) is np.ndarray}
    shared = set(overlapping(arrays, list(host_arrays(exposed))))
    # A read-only array may be one that a custom operator keeps and changes.
    shared.update(at for at, array in arrays.items() if not array.flags.writeable)
    return [
        value.copy() if at in shared else value if at in arrays else _located(value, transfers)
        for at, value in enumerate(kept)
    ]


def _located(value: Value, transfers: Transfers) -> Value:
    """A device's tensor remembers its memory, in case the session's providers change."""
    if isinstance(value, list):
        return [_located(item, transfers) for item in value]
    if memory := transfers.memories.get(transfers.locate(value)):
        return Located(value, memory)
    return value.copy() if isinstance(value, np.ndarray | dict) else value
