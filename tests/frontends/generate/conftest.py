import pytest

for package in ("tokenizers", "jinja2"):
    pytest.importorskip(package, reason="the `text` extra is not installed")
