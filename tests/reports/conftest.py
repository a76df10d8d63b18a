import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browse():
    """Opens the report of a folder in Chromium."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def browse(folder, **options):
            page, events = browser.new_page(**options), []
            for kind in ["request", "dialog", "console", "pageerror"]:
                page.on(kind, lambda _, kind=kind: events.append(kind))
            page.goto((folder / "report.html").as_uri())
            assert events == ["request"], "the page loads nothing else and runs nothing"
            return page

        yield browse
