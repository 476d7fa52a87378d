"""The system's Chromium, signed in to a server's console."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from harness.server import TOKEN


@contextmanager
def console_page(server, **options):
    program = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    with sync_playwright() as playwright:
        # Without one on the PATH, Playwright uses the browser that `playwright install` fetched.
        page = playwright.chromium.launch(executable_path=program).new_page(**options)
        page.set_default_timeout(120_000)
        page.goto(f"{server.url}/console")
        yield page


def sign_in(page, token=TOKEN):
    page.get_by_label("Admin token").fill(token)
    page.keyboard.press("Enter")
