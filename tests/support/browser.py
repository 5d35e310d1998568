"""Headless Chromium that can reach nothing but loopback."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextlib.contextmanager
def new_browser():
    with sync_playwright() as playwright:
        nowhere_else = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with contextlib.closing(
            playwright.chromium.launch(executable_path=CHROMIUM, args=[nowhere_else])
        ) as browser:
            yield browser


@contextlib.contextmanager
def new_page():
    with new_browser() as browser:
        yield browser.new_page(ignore_https_errors=True)


def sign_in(page, token):
    page.get_by_label("The admin's token").fill(token)
    page.get_by_role("button", name="Sign in").click()
