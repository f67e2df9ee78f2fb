"""`explain --html`, in a real browser."""

import shutil

import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from ortcore_cli.page import render_page
from ortcore_cli.tools.setup import Setup
from tests.core import fakes

HOSTILE = "</code></title><img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if program is None:
        pytest.skip("no Chromium is on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser):
    """Opens a file, and afterwards checks that it asked for nothing else and raised nothing."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.set_default_timeout(120_000)
    for event in ("dialog", "pageerror", "console"):
        page.on(event, lambda what: trouble.append(str(what)))
    page.on(
        "request", lambda request: request.is_navigation_request() or trouble.append(request.url)
    )

    def go(path):
        page.goto(path.resolve().as_uri())
        return page

    yield go
    page.close()
    assert not trouble


def test_five_thousand_nodes_stay_readable_and_names_stay_text(show, tmp_path):
    nodes = [
        make_node("Sin" if n % 10 == 9 else "Neg", [f"v{n}"], [f"v{n + 1}"], f"node{n}")
        for n in range(5000)
    ]
    nodes[4999].name = HOSTILE
    setup = Setup.parse(
        make_model(nodes, {"v0": np.float32([1])}), [fakes.fake(ops={"Neg"}), fakes.NUMPY]
    )
    with setup.with_settings(plan_only=True).open() as engine:
        (path := tmp_path / "page.html").write_text(render_page(HOSTILE, engine.explain()), "utf-8")
    page = show(path)

    assert page.inner_text("h1") == HOSTILE and page.locator("img").count() == 0
    boxes = page.eval_on_selector_all(
        "svg a rect",
        "all => all.map(r => [r.getBoundingClientRect().width, r.getAttribute('fill')])",
    )
    assert len(boxes) == 1000 and min(width for width, _ in boxes) >= 6
    assert len({colour for _, colour in boxes}) == 2
    width, height = page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert width <= 1200 and height < 2000
    assert page.locator("summary", has_text="Sin is not on the list").count() == 1

    page.locator("svg a").nth(2).click()
    page.get_by_text("node10", exact=True).wait_for()
    page.fill("#filter", "onerror")
    assert page.locator("#partitions li:visible code").all_inner_texts() == [HOSTILE]


def test_measured_time_and_memory_are_shown(files, command, show, tmp_path):
    command(f"explain model.onnx --providers {fakes.NUMPY} --html page.html --input x.npy")
    text = show(tmp_path / "page.html").inner_text("body")
    assert "ms a run" in text and "4.1 kB of weights" in text and "product0" in text
