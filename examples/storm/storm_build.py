"""Makes a Storm installation from Maven's jars, with Weir's library and the topology, once."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from tools import CHECKOUT, cache, maven, note

VERSION = "2.8.3"
_MODULES = ("clients/java/common", "clients/java/storm", "examples/storm/job")
_POMS = ("clients/java/pom.xml", "examples/storm/pom.xml")
_PROTOS = ("engine", "monitor", "scenario", "service_level")
_LOGGING = """\
<Configuration>
  <Appenders>
    <{appender} name="log" {where}><PatternLayout pattern="%d %p %c{{1}} %m%n"/></{appender}>
  </Appenders>
  <Loggers><Root level="warn"><AppenderRef ref="log"/></Root></Loggers>
</Configuration>
"""


def _sources() -> list[Path]:
    files = [CHECKOUT / pom for pom in _POMS]
    files += [CHECKOUT / f"proto/weir/v1/{name}.proto" for name in _PROTOS]
    for module in _MODULES:
        files += [CHECKOUT / module / "pom.xml", *sorted((CHECKOUT / module).glob("src/**/*.java"))]
    return files


def _install(built: Path, home: Path) -> None:
    (home / "extlib").mkdir(parents=True)
    library = next(built.glob("clients/java/storm/target/weir-storm-*-all.jar"))
    library.rename(home / "extlib" / library.name)
    (built / "examples/storm/job/target/alarms.jar").rename(home / "alarms.jar")
    (built / "examples/storm/job/target/lib").rename(home / "lib")
    (home / "lib-worker").symlink_to("lib")
    (home / "log4j2").mkdir()
    file = 'fileName="${sys:storm.log.dir}/worker.log"'
    (home / "log4j2/worker.xml").write_text(_LOGGING.format(appender="File", where=file))
    (home / "log4j2/cluster.xml").write_text(_LOGGING.format(appender="Console", where=""))


def storm_home() -> Path:
    """The library's tests run first. It is built from a copy, so the checkout may be read-only."""
    files = _sources()
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in [*files, Path(__file__)]))
    home = cache() / f"storm-{VERSION}-{digest.hexdigest()[:16]}"
    if home.exists():
        return home
    note(f"Fetching Storm {VERSION}, and building and testing Weir's library and the topology.")
    with tempfile.TemporaryDirectory(dir=home.parent) as folder:
        scratch = Path(folder)
        for file in files:
            copy = scratch / file.relative_to(CHECKOUT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        maven(scratch / "examples/storm/pom.xml", "package")
        _install(scratch, scratch / "home")
        if not home.exists():
            (scratch / "home").rename(home)
    return home
