"""Starting the library as the options ask."""

from ortcore.plugin import EPFail, InvalidArgument, warn
from ortcore_qnn.binding.backend import Backend, UnknownSoc
from ortcore_qnn.binding.library import QnnError
from ortcore_qnn.binding.locate import INSTALL_HINT, find_backend, is_simulator
from ortcore_qnn.binding.power import MODES, PowerVote
from ortcore_qnn.options import QnnOptions

# The Snapdragon X Elite. With no SoC, the simulator fails to compile several operators.
SIMULATED_SOC = 60


def warn_no_effect(option: str, reason: str) -> None:
    warn(f"QNNExecutionProvider option {option} has no effect: {reason}.")


def open_backend(options: QnnOptions) -> Backend:
    if options.backend_type not in (None, "htp"):
        raise EPFail(f"backend_type is {options.backend_type!r}, and only 'htp' is supported")
    if (path := find_backend(options.backend_path)) is None:
        wanted = repr(options.backend_path) if options.backend_path else "Qualcomm's HTP library"
        raise EPFail(f"{wanted} was not found: {INSTALL_HINT}")
    try:
        backend = Backend(path, options.soc_model or SIMULATED_SOC * is_simulator())
    except UnknownSoc as error:
        raise InvalidArgument(f"QNNExecutionProvider option 'soc_model': {error}") from None
    except QnnError as error:
        raise EPFail(str(error)) from None
    for option, reason in options.without_effect(simulated=is_simulator()):
        warn_no_effect(option, reason)
    return backend


def vote_for_power(backend: Backend, options: QnnOptions) -> PowerVote | None:
    mode = MODES.get(options.htp_performance_mode)
    if not (mode or options.rpc_control_latency):
        return None
    try:
        return PowerVote(backend, mode, options.rpc_control_latency)
    except QnnError as error:
        warn_no_effect("htp_performance_mode" if mode else "rpc_control_latency", str(error))
        return None
