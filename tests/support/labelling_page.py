"""The labelling page in a real browser."""

import contextlib
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from ipumae.core.labelling.fit_job import FitJob
from ipumae.core.labelling.server import Server
from support.browser import BROWSER, OFFLINE


@contextlib.contextmanager
def serving(session, port=0):
    server = Server(session, FitJob(lambda: {"output": "<img class=planted src=x>"}), port)
    with server.running():
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE.split())


@pytest.fixture
def page(browser):
    context, errors, hosts = browser.new_context(), [], set()
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield context.new_page()
    context.close()
    assert not errors and hosts == {"127.0.0.1"}


def shown(page):
    """The images' names, once the page is at rest and all that it must show has loaded."""
    page.wait_for_function(
        """() => document.querySelector("#grid:not(.busy) figure") &&
        [...document.querySelectorAll(".batch img")].every((image) => image.complete)""",
        timeout=60_000,
    )
    return page.locator("figure").evaluate_all("figures => figures.map((x) => x.title)")


def captions(page, part="#grid"):
    return page.locator(f"{part} figcaption bdi").all_text_contents()


def saved(page, count):
    expect(page.locator("#saved")).to_have_text(f"{count} labels saved")
    return shown(page)
