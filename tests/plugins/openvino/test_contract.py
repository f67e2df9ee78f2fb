from ortcore.testing.contract import ProviderContract


class TestOpenVINO(ProviderContract):
    provider = "OpenVINOExecutionProvider"


class TestOpenVINOInBfloat16(ProviderContract):
    provider = "OpenVINOExecutionProvider", {"precision": "BF16"}
    tolerance = 3e-2
