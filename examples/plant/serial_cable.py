"""Two pseudo-terminals, joined as by a null-modem cable."""

import asyncio
import os
import tty
from contextlib import suppress


class SerialCable:
    """Both making and closing it need the running event loop, which carries the bytes."""

    def __init__(self) -> None:
        # The terminals stay open here, or else the cable would fail whenever a user leaves.
        (one, one_end), (other, other_end) = os.openpty(), os.openpty()
        self._sides, self._terminals = (one, other), (one_end, other_end)
        self.ends = os.ttyname(one_end), os.ttyname(other_end)
        for terminal in self._terminals:
            tty.setraw(terminal)
        for source, target in ((one, other), (other, one)):
            os.set_blocking(source, False)
            asyncio.get_running_loop().add_reader(source, _carry, source, target)

    async def close(self) -> None:
        for side in self._sides:
            asyncio.get_running_loop().remove_reader(side)
        for descriptor in (*self._sides, *self._terminals):
            os.close(descriptor)


def _carry(source: int, target: int) -> None:
    # What nobody reads is lost, as on a wire.
    with suppress(BlockingIOError):
        os.write(target, os.read(source, 4096))
