"""What all the servers have in common."""

from abc import ABC, abstractmethod
from typing import Self


class Service(ABC):
    """It is made stopped, and runs for the length of a `with` block."""

    @abstractmethod
    def start(self) -> None:
        """Starts it, unless it runs, and returns once it answers. Its address never changes."""

    @abstractmethod
    def stop(self) -> None:
        """Does nothing unless it runs."""

    def close(self) -> None:
        """Stops it for good."""
        self.stop()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
