"""A file that grows at a set pace."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self


class PacedFeed:
    """Within its `with` block, it appends `rate` lines a second. `lines` makes them by number."""

    def __init__(
        self, path: Path, rate: float, lines: Callable[[range], bytes], tick_seconds: float = 0.01
    ) -> None:
        self.path, self.rate = path, rate
        self._lines, self._tick_seconds = lines, tick_seconds
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing)
        path.touch()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _keep_writing(self) -> None:
        written, due, then = 0, 0.0, time.monotonic()
        with self.path.open("ab") as file:
            while not self._stopping.wait(self._tick_seconds):
                now = time.monotonic()
                due += self.rate * (now - then)
                file.write(self._lines(range(written, int(due))))
                file.flush()
                written, then = int(due), now
