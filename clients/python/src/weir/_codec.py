"""How an operator's state becomes bytes, and comes back."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class Codec(NamedTuple):
    """Two functions, such that `decode(encode(state))` is the same state again."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]


# The protocol is fixed so that state can move to a node with an older Python.
PICKLE = Codec(partial(pickle.dumps, protocol=5), pickle.loads)
