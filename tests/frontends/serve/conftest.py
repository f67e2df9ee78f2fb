import pytest

for package in ("uvicorn", "grpc", "tritonclient", "trustme"):
    pytest.importorskip(package, reason="the `serve` extra or its test clients are not installed")
