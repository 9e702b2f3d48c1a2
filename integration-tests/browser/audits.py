"""Runs the checks of audits.mjs on a page."""

import time
from pathlib import Path

from playwright.sync_api import Page

from harness import PATIENCE_SECONDS

AUDITS = Path(__file__).with_name("audits.mjs").read_text().rstrip().removesuffix(";")
PHONE_WIDTHS = (390, 360)
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def assert_fits_phones(page: Page) -> None:
    """Leaves the page at the narrowest width."""
    for width in PHONE_WIDTHS:
        page.set_viewport_size({"width": width, "height": 740})
        _await_no_faults(page, "phone", f"at {width} px")


def assert_readable_badges(page: Page) -> None:
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        _await_no_faults(page, "contrast", f"in {scheme}")


def _await_no_faults(page: Page, audit: str, when: str) -> None:
    """Views are drawn again some frames after a change, so a fault counts only if it stays."""
    deadline = time.monotonic() + PATIENCE_SECONDS / 4
    while True:
        page.evaluate(TWO_FRAMES)
        faults = page.evaluate(f"{AUDITS}.{audit}()")
        if not faults:
            return
        assert time.monotonic() < deadline, "\n".join([f"{page.url} {when}:", *sorted(set(faults))])
