"""Votes for the NPU's clocks, and for the latency of calls to it."""

import weakref
from collections.abc import Mapping
from ctypes import POINTER, byref, c_uint32, c_void_p
from typing import Any, NamedTuple

from ortcore_qnn.binding import structs
from ortcore_qnn.binding.backend import Backend
from ortcore_qnn.binding.library import QnnError, c_function

_CLOCKS, _RPC_CONTROL_LATENCY = 1, 2
_PERFORMANCE, _POWER_SAVING = 0x10, 0x4


class Mode(NamedTuple):
    voltage_corner: int
    # Whether the clocks may follow the load.
    scaling: bool = True
    sleep_latency_us: int = 1000
    policy: int = _PERFORMANCE


MODES: Mapping[str, Mode] = {
    "burst": Mode(0xA0, False, 40),
    "sustained_high_performance": Mode(0xA0, False, 40),
    "high_performance": Mode(0x80, False, 100),
    "balanced": Mode(0x70),
    "low_balanced": Mode(0x60),
    "high_power_saver": Mode(0x50),
    "power_saver": Mode(0x40),
    "low_power_saver": Mode(0x30),
    "extreme_power_saver": Mode(0x10, policy=_POWER_SAVING),
}


class PowerVote:
    """In force until it is closed."""

    def __init__(self, backend: Backend, mode: Mode | None, rpc_latency_us: int) -> None:
        table, client = POINTER(structs.PowerFunctions)(), c_uint32()
        with backend.exclusive() as library:
            library.call("deviceGetInfrastructure", byref(table))
            create = c_function(table.contents.create, c_uint32, c_uint32, c_void_p)
            if create(0, 0, byref(client)):
                raise QnnError("the NPU does not take power settings")
            destroy = c_function(table.contents.destroy, c_uint32)
            self.close = weakref.finalize(self, _withdraw, backend, destroy, client.value)
            entries = [_clocks(client.value, mode)] if mode else []
            if rpc_latency_us:
                entries.append(structs.words(_RPC_CONTROL_LATENCY, rpc_latency_us))
            vote = c_function(table.contents.set, c_uint32, c_void_p)
            if status := vote(client, structs.pointer_list(entries)) & 0xFFFF:
                raise QnnError(f"the NPU refused the power settings with error {status}")


def _clocks(client: int, mode: Mode) -> Any:
    """Most fields follow a flag that sets them. A corner has a minimum, target and maximum."""
    corners = (1, *[mode.voltage_corner] * 3)
    scaling, sleep = (1, mode.scaling, mode.policy), (1, mode.sleep_latency_us, 0, 0)
    return structs.words(_CLOCKS, client, *scaling, *sleep, *corners, *corners)


def _withdraw(backend: Backend, destroy: Any, client: int) -> None:
    if not backend.inherited:
        with backend.exclusive():
            destroy(client)
