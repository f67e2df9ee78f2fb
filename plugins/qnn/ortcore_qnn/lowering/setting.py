"""What a session fixes for all that it lowers."""

from dataclasses import dataclass

from ortcore.plugin import Context
from ortcore_qnn.binding.backend import Backend


@dataclass(frozen=True)
class Setting:
    backend: Backend
    context: Context
    # Whether the host quantizes a partition's float inputs and dequantizes its results.
    host_quantizes: bool
