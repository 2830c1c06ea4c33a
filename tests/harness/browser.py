"""The console in a real Chromium."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from harness.waiting import WAIT_SECONDS

_WATCH_POLICY = """
addEventListener("securitypolicyviolation", (event) => {
    console.error(`policy violated: ${event.violatedDirective} ${event.sample}`);
});
"""


@contextlib.contextmanager
def chromium():
    """Other tests' event loops cannot run in this thread while it is open."""
    program = shutil.which("chromium")
    assert program, "the console's tests need Chromium on the PATH, as `chromium`"
    expect.set_options(timeout=1000 * WAIT_SECONDS)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser


class Console:
    """One tab. It gathers what it requests, and the errors of its scripts and of its policy."""

    def __init__(self, browser, server, **options):
        self.server, self.errors, self.requested = server, [], []
        self.context = browser.new_context(**{"viewport": {"width": 1360, "height": 860}} | options)
        self.context.set_default_timeout(1000 * WAIT_SECONDS)
        self.page = page = self.context.new_page()
        page.add_init_script(_WATCH_POLICY)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("console", self._note_message)

    def _note_message(self, message):
        # The browser reports each status of 400 or more like this.
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.errors.append(message.text)

    def open(self, view=""):
        self.page.goto(f"{self.server.url}/console{view}")
        return self

    def sign_in(self, key=None):
        self.page.get_by_label("API key").fill(key or self.server.key)
        self.press("Sign in")
        return self

    def press(self, name):
        """Press a button: the dialog's, if one is open."""
        dialog = self.page.get_by_role("dialog")
        within = dialog if dialog.count() else self.page
        within.get_by_role("button", name=name, exact=True).click()

    def confirm(self, name):
        """Wait for the dialog, press its button, and wait until it has done its work."""
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("button", name=name, exact=True).click()
        expect(dialog).to_have_count(0)

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).first.click()

    def shows(self, text):
        expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)

    def lacks(self, text):
        expect(self.page.locator("body")).not_to_contain_text(text, use_inner_text=True)

    def has_rows(self, count):
        expect(self.page.locator(".table tbody tr")).to_have_count(count)

    def filter_by(self, text):
        self.page.get_by_label("Filter", exact=True).fill(text)
        self.page.keyboard.press("Enter")

    def item(self, text):
        return self.page.get_by_role("treeitem").filter(has_text=text)

    def photograph(self, name):
        """Save a picture of the view, if AENV_TEST_SCREENSHOTS names a directory for them."""
        if directory := os.environ.get("AENV_TEST_SCREENSHOTS"):
            self.page.screenshot(path=Path(directory, f"{name}.png"))
