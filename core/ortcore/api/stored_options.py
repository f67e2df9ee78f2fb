"""Session options that a model carries, as JSON under the metadata key `ort_config`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ortcore.api.errors import Misuse
from ortcore.api.options import SessionOptions

_VARIABLE, _KEY = "ORT_LOAD_CONFIG_FROM_MODEL", "ort_config"
# The only options that a model may set, and their values.
_ALLOWED = {
    "intra_op_num_threads": range(2**12),
    "inter_op_num_threads": range(2**12),
    "execution_mode": (0, 1),
    "graph_optimization_level": (0, 1, 2, 3, 99),
    "enable_profiling": (0, 1),
}


def reads_stored_options(keywords: Mapping[str, Any]) -> bool:
    """Only on request, since a model could otherwise start threads and write profiles."""
    return int(keywords.get("read_config_from_model", os.environ.get(_VARIABLE) == "1")) == 1


def apply_stored_options(metadata: Mapping[str, str], options: SessionOptions) -> None:
    try:
        stored = dict(json.loads(metadata.get(_KEY, "{}")).get("session_options", {}))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Misuse(f"The model's {_KEY!r} is not a JSON object of options: {error}") from None
    for name, allowed in _ALLOWED.items():
        if name not in stored:
            continue
        if type(stored[name]) is not int or stored[name] not in allowed:
            raise Misuse(f"The model's {_KEY!r} gives {name} a value that is not in {allowed}.")
        setattr(options, name, stored[name])
