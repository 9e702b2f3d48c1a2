"""Fetches the jars of Apache Kafka through Maven, once."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from tools import cache, maven, note

_POM = Path(__file__).with_name("pom.xml")


def kafka_jars() -> Path:
    """Maven works on a copy of the POM, so the checkout may be read-only."""
    jars = cache() / f"kafka-{hashlib.sha256(_POM.read_bytes()).hexdigest()[:16]}"
    if jars.exists():
        return jars
    note("Fetching Apache Kafka.")
    with tempfile.TemporaryDirectory(dir=jars.parent) as folder:
        maven(Path(shutil.copy(_POM, folder)), "dependency:copy-dependencies")
        if not jars.exists():
            Path(folder, "target/dependency").rename(jars)
    return jars
