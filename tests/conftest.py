import os
from pathlib import Path

import pytest

from benchmarks import models

os.environ.setdefault("ORTCORE_TEST_CACHE", str(Path(__file__).parents[1] / ".pytest_cache/cases"))
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
for variable in ("ORTCORE_PROVIDERS", "ORTCORE_PLUGINS", "ORTCORE_WEIGHT_BUDGET"):
    os.environ.pop(variable, None)


def pytest_addoption(parser):
    parser.addoption(
        "--repin", action="store_true", help="record which node cases each provider now passes"
    )


@pytest.fixture
def assert_pinned(request):
    """Checks node cases' outcomes against the test folder's list of those that pass.

    None may be wrong, and none on the list may be declined: a provider that lost an operator would
    otherwise only look a little less capable.
    """

    def check(outcomes, file="passing_cases.txt"):
        assert [o for o in outcomes if o.status not in ("passed", "declined")] == []
        path = request.path.with_name(file)
        if request.config.getoption("--repin"):
            others = set(path.read_text().split() if path.exists() else ())
            others -= {o.name for o in outcomes}
            passing = others | {o.name for o in outcomes if o.status == "passed"}
            path.write_text("".join(f"{name}\n" for name in sorted(passing)))
        pinned = set(path.read_text().split())
        assert pinned & {o.name for o in outcomes}, "none of these cases is pinned"
        assert [o for o in outcomes if o.name in pinned and o.status != "passed"] == []

    return check


@pytest.fixture(scope="session")
def hub_file():
    """Fetches a file from the model hub, or skips the test where the hub cannot be reached."""

    def fetch(repository, name):
        try:
            return models.hub_file(repository, name)
        except OSError as error:
            pytest.skip(f"{repository} cannot be fetched: {error}")

    return fetch


@pytest.fixture(scope="session")
def minilm(hub_file):
    return hub_file(models.MINILM_REPOSITORY, models.HUB_FILES["minilm"])


@pytest.fixture(scope="session")
def minilm_int8(hub_file):
    return hub_file(models.MINILM_REPOSITORY, models.HUB_FILES["minilm-int8"])


@pytest.fixture(scope="session")
def exported():
    """Finds "resnet50", "vit" or "distilgpt2". Exporting needs PyTorch, so tests never do it."""

    def find(name):
        if not models.exported_path(name).exists():
            pytest.skip(f"{name} is not exported: run `python -m benchmarks.models {name}`")
        return models.exported_path(name)

    return find
