"""Fetches Flink and builds the job, once."""

import hashlib
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from tools import CHECKOUT, cache, maven, note, require, run

VERSION = "2.3.0"
# The Flink project publishes its distribution's jars in this wheel, and not for Maven.
_WHEEL = f"apache-flink-libraries=={VERSION}"
_WHEEL_SHA256 = "38ece876553286b3a285cf344c2d2038f8a7ca10da5df54d5107250386d64151"
_JARS = ("flink-dist-*", "flink-connector-files-*", "log4j-*")
_SOURCES = ("clients/java/common", "clients/java/flink", "examples/flink/job")
_POMS = ("clients/java/pom.xml", "examples/flink/pom.xml")


@contextmanager
def _making(result: Path) -> Iterator[Path]:
    """A scratch folder, whose entry of the result's name becomes the result if all goes well."""
    with tempfile.TemporaryDirectory(dir=result.parent) as scratch:
        yield Path(scratch)
        if not result.exists():
            (Path(scratch) / result.name).rename(result)


def flink_jars() -> Path:
    """The folder that has them."""
    jars = cache() / f"flink-{VERSION}"
    if jars.exists():
        return jars
    note(f"Fetching Flink {VERSION}, which is 330 MB.")
    with _making(jars) as scratch:
        wanted = scratch / "requirements.txt"
        wanted.write_text(f"{_WHEEL} --hash=sha256:{_WHEEL_SHA256}\n")
        pip = (sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:")
        run("fetch Flink with pip", *pip, "--requirement", wanted, "--dest", scratch)
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            for name in wheel.namelist():
                if any(fnmatch(name, f"pyflink/lib/{jar}") for jar in _JARS):
                    wheel.extract(name, scratch)
        (scratch / "pyflink/lib").rename(scratch / jars.name)
    return jars


def job_jar() -> Path:
    """The library's tests run first. It is built from a copy, so the checkout may be read-only."""
    files = [CHECKOUT / pom for pom in _POMS]
    for module in _SOURCES:
        files += [CHECKOUT / module / "pom.xml", *sorted((CHECKOUT / module).glob("src/**/*.java"))]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    jar = cache() / f"averages-{digest[:16]}.jar"
    if jar.exists():
        return jar
    note("Building the job.")
    with _making(jar) as scratch:
        for file in files:
            copy = scratch / file.relative_to(CHECKOUT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        maven(scratch / "examples/flink/pom.xml", "package")
        (scratch / "examples/flink/job/target/averages.jar").rename(scratch / jar.name)
    return jar


def extended_jar(sources: Path, result: Path) -> Path:
    """The job's jar with more classes, from the Java files in a folder."""
    javac, jar = (require(program, "install a JDK, 17 or later") for program in ("javac", "jar"))
    shutil.copyfile(job_jar(), result)
    with tempfile.TemporaryDirectory() as classes:
        # Flink's jars name other jars and annotations that they do not bring along.
        lint = ("-Xlint:all,-path,-classfile", "-Werror", "-proc:none")
        paths = ("-cp", f"{result}:{flink_jars()}/*", "-d", classes)
        run(f"compile {sources}", javac, "--release", "17", *lint, *paths, *sources.glob("*.java"))
        run(f"pack {result}", jar, "--update", "--file", result, "-C", classes, ".")
    return result
