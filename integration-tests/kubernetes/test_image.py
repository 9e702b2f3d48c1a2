"""What can be said of deploy/Dockerfile without building it, which ../image/check does."""

import tomllib
from pathlib import Path

from support import CHECKOUT, WEIR


def is_in_context(path: Path) -> bool:
    """Of the patterns in .dockerignore, the last that matches the path or a parent decides."""
    is_in = True
    for line in (CHECKOUT / ".dockerignore").read_text().splitlines():
        pattern = line.removeprefix("!")
        if pattern.startswith("**/"):
            matches = pattern.removeprefix("**/") in path.parts
        else:
            matches = pattern == "*" or path.is_relative_to(pattern)
        is_in = line.startswith("!") if matches else is_in
    return is_in


def test_the_build_context_has_all_that_the_binary_is_made_from() -> None:
    # Cargo lists them beside the binary.
    listed = map(Path, WEIR.with_suffix(".d").read_text().split()[1:])
    paths = {path.resolve() for path in listed}
    sources = {path.relative_to(CHECKOUT) for path in paths if path.is_relative_to(CHECKOUT)}
    sources = {path for path in sources if "out" not in path.parts or "build" not in path.parts}
    assert Path("cli/src/main.rs") in sources
    members = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]["members"]
    for member in members:
        sources |= {own.relative_to(CHECKOUT) for own in CHECKOUT.glob(f"{member}/Cargo.toml")}
    assert [path for path in sources if not is_in_context(path)] == []


def test_keys_and_data_stay_out_of_the_build_context() -> None:
    for path in ("weir-certs/ca-key.pem", "cli/weir-certs/ca-key.pem", "weir-data/x", ".git/HEAD"):
        assert not is_in_context(Path(path))
