from ortcore.testing.contract import ProviderContract


class TestQnn(ProviderContract):
    provider = "QNNExecutionProvider"
    tolerance = 1e-2
