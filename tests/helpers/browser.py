"""Opens a report in a real browser, and fails on any error, dialog or request to the network."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from tests.helpers.support import need


@contextlib.contextmanager
def opened(path, width=1280):
    need(shutil.which("chromium"), "chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        ).new_page(viewport={"width": width, "height": 900})
        trouble = []
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: (
                request.url != path.as_uri()
                and not request.url.startswith(("data:", "blob:"))
                and trouble.append(request.url)
            ),
        )
        page.goto(path.as_uri())
        yield page
        assert trouble == []
