import pytest

for package in ("ray", "pyarrow", "tqdm"):
    pytest.importorskip(package, reason="the `cluster` extra is not installed")


@pytest.fixture
def without_ray(monkeypatch):
    """Jobs run their batches in this process. Gives the list of the feeds that they ran."""
    from ortcore_cluster.jobs import job
    from tests.frontends.cluster.helpers import LocalDispatcher, LocalFleet

    feeds = []
    monkeypatch.setattr(job, "Fleet", LocalFleet)
    monkeypatch.setattr(job, "Dispatcher", lambda fleet: LocalDispatcher(fleet, feeds))
    return feeds
