"""Makes docs/dashboard.png from the real demo: WEIR_BINARY=PATH python screenshot.py"""

import tempfile
from pathlib import Path

from harness import Demo, chromium

IMAGE = Path(__file__).resolve().parents[2] / "docs" / "dashboard.png"
LARGEST_BYTES = 400_000
# By then the load has surged and the limits have followed it.
STORY_MS = 42_000


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, chromium() as browser:
        demo = Demo(Path(directory), "60s")
        try:
            page = browser.new_page(viewport={"width": 1760, "height": 1150}, color_scheme="light")
            page.goto(demo.dashboard)
            page.wait_for_timeout(STORY_MS)
            page.locator(".entry.is-move", has_text="Helped").last.click()
            page.locator(".waterfall").wait_for()
            if page.locator(".notice").count() > 0:
                raise SystemExit("the demo is in trouble; try again on a machine that is idle")
            page.mouse.move(0, 0)
            page.screenshot(path=IMAGE)
        finally:
            demo.stop()
    if IMAGE.stat().st_size > LARGEST_BYTES:
        raise SystemExit(f"{IMAGE} is larger than {LARGEST_BYTES} bytes")


if __name__ == "__main__":
    main()
