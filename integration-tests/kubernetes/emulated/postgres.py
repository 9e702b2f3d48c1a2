"""This machine's PostgreSQL, started as the official image starts its own."""

from pathlib import Path

DATA = "/var/lib/postgresql/data"
SCRIPT = f"""
    export PGDATA={DATA}
    echo "$POSTGRES_PASSWORD" |
        initdb --no-sync --auth=scram-sha-256 --username="$POSTGRES_USER" --pwfile=/dev/stdin
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    exec postgres -c listen_addresses='*' -c unix_socket_directories= "$@"
"""


def entrypoint() -> list[str]:
    servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert servers, "install Debian's package `postgresql`"
    return ["sh", "-ec", f"PATH={servers[-1].parent}:$PATH{SCRIPT}", "sh"]
