"""The command line of an engine's example."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from children import Children, Failure, interrupt_on_signals
from summary import Summary
from tools import note

Say = Callable[[str], None]


def main(description: str | None, tell: Callable[[Children, Path, Say], Summary]) -> NoReturn:
    """`tell` gets a folder that is removed afterwards."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--json", action="store_true", help="print one JSON document, and all else to stderr"
    )
    as_json = parser.parse_args().json
    say: Say = note if as_json else partial(print, flush=True)
    interrupt_on_signals()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="weir-example-") as folder,
            Children(Path(folder) / "logs") as children,
        ):
            summary = tell(children, Path(folder), say)
    except (Failure, KeyboardInterrupt) as failure:
        error = str(failure) or "the example was interrupted"
        if as_json:
            print(json.dumps({"error": error}))
        sys.exit(f"error: {error}")
    say(summary.text)
    if as_json:
        print(json.dumps(summary.json))
    sys.exit(0 if summary.succeeded else 1)
