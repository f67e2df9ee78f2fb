import os
import shutil

import pytest

# The S3 client must never ask a cloud's metadata address for a region or for keys.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

for package in ("ray", "pyarrow", "tqdm"):
    pytest.importorskip(package, reason="the `cluster` extra is not installed")


@pytest.fixture
def workers(monkeypatch):
    """Jobs run in this process."""
    from tests.frontends.cluster.local_crew import Workers

    return Workers().install(monkeypatch)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    from tests.frontends.cluster.store import running_store

    if not shutil.which("weed"):
        pytest.skip("SeaweedFS, the S3 server, is not on the PATH; .ci/run installs it")
    with running_store(tmp_path_factory.mktemp("store")) as store:
        yield store
