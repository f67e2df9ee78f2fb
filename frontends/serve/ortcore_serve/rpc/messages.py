"""The protocol's protobuf messages, with the fields that the server uses.

They live in a pool of their own: generated modules put theirs in the default one, where two that
define this protocol collide. Only numbers and types reach the wire, so nothing is nested here.
"""

import functools
import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

_DATA_TYPES = (
    "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
)
_MODEL = "1 name string, 2 version string"
_INFER = "1 model_name string, 2 model_version string, 3 id string"
_TENSOR = "1 name string, 2 datatype string, 3 shape [int64]"
_PORT = "1 name string, 2 data_type DataType"

# Each field is "NUMBER NAME TYPE". [TYPE] is repeated, and {TYPE} a map from strings.
MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 live bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 ready bool",
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": "1 ready bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_MODEL}, 3 extensions [string]",
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": """1 name string, 2 versions [string], 3 platform string,
        4 inputs [Tensor], 5 outputs [Tensor]""",
    "Tensor": _TENSOR,
    "ModelInferRequest": f"""{_INFER}, 4 parameters {{Parameter}}, 5 inputs [Input],
        6 outputs [RequestedOutput], 7 raw_input_contents [bytes]""",
    "Input": f"{_TENSOR}, 4 parameters {{Parameter}}, 5 contents Contents",
    "RequestedOutput": "1 name string, 2 parameters {Parameter}",
    "Parameter": "2 int64_param int64, 5 uint64_param uint64",
    "Contents": """1 bool_contents [bool], 2 int_contents [int32], 3 int64_contents [int64],
        4 uint_contents [uint32], 5 uint64_contents [uint64], 6 fp32_contents [float],
        7 fp64_contents [double], 8 bytes_contents [bytes]""",
    "ModelInferResponse": f"{_INFER}, 5 outputs [Tensor], 6 raw_output_contents [bytes]",
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": "1 config Config",
    "Config": """1 name string, 2 platform string, 3 version_policy VersionPolicy,
        4 max_batch_size int32, 5 input [ConfigInput], 6 output [ConfigOutput],
        14 parameters {ConfigParameter}, 17 backend string""",
    "VersionPolicy": "1 latest Latest",
    "Latest": "1 num_versions uint32",
    "ConfigInput": f"{_PORT}, 4 dims [int64], 8 optional bool",
    "ConfigOutput": f"{_PORT}, 3 dims [int64]",
    "ConfigParameter": "1 string_value string",
    "ModelStatisticsRequest": _MODEL,
    "ModelStatisticsResponse": "1 model_stats [Statistics]",
    "Statistics": f"""{_MODEL}, 3 last_inference uint64, 4 inference_count uint64,
        5 execution_count uint64, 6 inference_stats Durations, 7 batch_stats [BatchDurations]""",
    "Durations": """1 success Duration, 2 fail Duration, 3 queue Duration,
        4 compute_input Duration, 5 compute_infer Duration, 6 compute_output Duration,
        7 cache_hit Duration, 8 cache_miss Duration""",
    "BatchDurations": """1 batch_size uint64, 2 compute_input Duration, 3 compute_infer Duration,
        4 compute_output Duration""",
    "Duration": "1 count uint64, 2 ns uint64",
    "RepositoryIndexRequest": "2 ready bool",
    "RepositoryIndexResponse": "1 models [IndexEntry]",
    "IndexEntry": f"{_MODEL}, 3 state string, 4 reason string",
    "RepositoryModelLoadRequest": "2 model_name string, 3 parameters {Unread}",
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": "2 model_name string",
    "RepositoryModelUnloadResponse": "",
    "Unread": "",
}

_Field = descriptor_pb2.FieldDescriptorProto


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", syntax="proto3")
    data_type = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_type.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field, kind in re.findall(r"(\d+) (\w+) ([^,]+)", fields):
            _add_field(message, int(number), field, kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _add_field(message: Any, number: int, name: str, kind: str) -> None:
    label = _Field.LABEL_REPEATED if kind[0] in "[{" else _Field.LABEL_OPTIONAL
    element = kind.strip("[]{}")
    if kind[0] == "{":
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", element)
        element = f"{message.name}.{entry.name}"
    field = message.field.add(number=number, name=name, label=label)
    if element.islower():
        field.type = getattr(_Field, f"TYPE_{element.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if element == "DataType" else _Field.TYPE_MESSAGE
        field.type_name = f".{element}"
