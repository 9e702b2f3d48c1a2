import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def deploy() -> Path:
    return Path(__file__).resolve().parents[2] / "deploy"


@pytest.fixture(scope="session")
def weir() -> Path:
    return Path(os.environ["WEIR_BINARY"])


@pytest.fixture(scope="session")
def aarch64_agent() -> Path:
    return Path(os.environ["WEIR_AARCH64_AGENT"])
