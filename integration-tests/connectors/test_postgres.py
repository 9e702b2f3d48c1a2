import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from cluster import wait_for
from pipelines import numbered, step
from servers import Link


@pytest.fixture
def login(cluster, postgres):
    return {"url": postgres.url, "password": cluster.secret("postgres", postgres.password)}


def sink(login, table, pin="cloud-1", **more):
    keys = {"pin": pin} if pin else {"allow": ["cloud"]}
    return step("db", "postgres-sink", {**login, "table": table, **more}, **keys)


def wait_for_rows(postgres, sql, count):
    return wait_for(lambda: postgres.rows(sql), until=lambda rows: len(rows) >= count)


# A few rows are inserted one by one, and many are copied.
@pytest.mark.parametrize("copies", [1, 200])
def test_fields_take_the_types_of_their_columns(flow, postgres, login, copies):
    table = f'{flow.name} "x"; DROP'
    quoted = '"' + table.replace('"', '""') + '"'
    postgres.execute(f"""
        CREATE DOMAIN {flow.name}_time AS timestamptz;
        CREATE TABLE {quoted} (id int GENERATED ALWAYS AS IDENTITY, at {flow.name}_time, day date,
            "a ""b" text, doc jsonb, tags text[], grid int[], exact numeric, ok bool, raw bytea,
            Speed real, unit text DEFAULT 'm/s',
            twice real GENERATED ALWAYS AS (2 * speed) STORED)""")
    text = "'); DROP TABLE x; --\t\\N\n\\.\r é"
    record = {
        "id": 99,
        "at": 1772371800250,
        "day": "01.03.2026",
        'a "b': text,
        "doc": {"k": [1, None, text]},
        "tags": [text, None, "NULL", "{a,b}"],
        "grid": [[1, 2], [3, 4.0]],
        "exact": 123456789012345678901234567890,
        "ok": True,
        "raw": "\\x00",
        "Speed": 1.5,
        "speeed": 1,
    }
    flow.send([record] * copies)
    flow.apply(sink(login, table))

    rows = wait_for_rows(postgres, f"SELECT * FROM {quoted} ORDER BY id", copies)
    at = datetime(2026, 3, 1, 13, 30, 0, 250_000, UTC)
    same = (text, record["doc"], record["tags"], [[1, 2], [3, 4]], Decimal(record["exact"]), True)
    expected = (at, date(2026, 3, 1), *same, b"\\x00", 1.5, "m/s", 3.0)
    assert rows == [(number + 1, *expected) for number in range(copies)]
    flow.wait_until_told("speeed", "warnings")


def test_a_refused_row_is_a_dead_letter_and_the_rest_go_on_in_order(flow, postgres, login):
    postgres.execute(f"""
        CREATE TABLE {flow.name} (id serial, n int NOT NULL CHECK (n <> -1), at timestamptz,
            UNIQUE (n) DEFERRABLE INITIALLY DEFERRED)""")
    bad = [{"n": "x"}, {"n": -1}, {"n": None}, {"n": 7}, {"n": 5000, "at": "soon"}, {"other": 1}]
    flow.send([*numbered(0, 500), *bad[:3], *numbered(500, 1000), *bad[3:], *numbered(1000, 1001)])
    flow.apply(sink(login, flow.name))

    rows = wait_for_rows(postgres, f"SELECT n FROM {flow.name} ORDER BY id", 1001)
    assert rows == [(number,) for number in range(1001)]
    reasons = {str(own["record"]): own["reason"] for own in flow.wait(len(bad), "bad")}
    causes = ["integer", "check constraint", "null", "unique", "`at` is not a time", "no field"]
    for record, cause in zip(bad, causes, strict=True):
        assert cause in reasons[str(record)]


@pytest.mark.parametrize("is_guarded", [False, True])
def test_row_security_and_a_type_s_syntax_error_blame_the_row(flow, postgres, login, is_guarded):
    postgres.execute(f"CREATE TABLE {flow.name} (n int, words tsquery)")
    if is_guarded:
        postgres.execute(f"""
            ALTER TABLE {flow.name} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE POLICY positive ON {flow.name} USING (n >= 0)""")
    bad = {"n": -1} if is_guarded else {"n": 0, "words": "a & &"}
    flow.send([*numbered(0, 100), bad, *numbered(100, 200)])
    flow.apply(sink(login, flow.name))
    assert len(wait_for_rows(postgres, f"SELECT n FROM {flow.name}", 200)) == 200
    assert [letter["record"] for letter in flow.wait(1, "bad")] == [bad]


@pytest.mark.parametrize("upsert", [True, ["k"]])
def test_an_upsert_changes_only_the_fields_that_a_record_has(flow, postgres, login, upsert):
    postgres.execute(f"CREATE TABLE {flow.name} (k text PRIMARY KEY, a int, b int)")
    flow.send([{"k": "x", "a": 1, "b": 1}, {"k": "x", "a": 2}, {"k": "x"}, {"k": "y", "b": 3}])
    flow.apply(sink(login, f"public.{flow.name.upper()}", upsert=upsert))
    rows = wait_for_rows(postgres, f"SELECT * FROM {flow.name} ORDER BY k", 2)
    assert rows == [("x", 2, 1), ("y", None, 3)]


def test_apply_names_what_is_wrong(flow, cluster, postgres, login, certificates):
    postgres.execute(f"CREATE TABLE {flow.name} (n int)")
    postgres.admin(f"CREATE TABLE {flow.name}_theirs (n int)")
    wrong = cluster.secret("wrong", "hunter2")
    for more, cause in [
        ({"password": wrong}, "password authentication failed"),
        ({"password": None}, "asks for a `password`"),
        ({"url": postgres.url + "x"}, 'database "plantx" does not exist'),
        ({"url": postgres.url.replace("weir@", "weir:hunter2@")}, "a password in a URL"),
        ({"table": "missing"}, "no table `missing`"),
        ({"table": f"{flow.name}_theirs"}, "permission denied"),
        ({"upsert": True}, "no primary key"),
        ({"upsert": "n"}, "no unique or exclusion constraint"),
        ({"upsert": "m"}, "`m`, which is no column"),
        ({"tls": {"ca": certificates.other_ca.certificate}}, "certificate"),
    ]:
        wanted = sink(login, flow.name)
        wanted["config"] = {k: v for k, v in {**wanted["config"], **more}.items() if v is not None}
        message = flow.refusal(wanted)
        assert cause in message
        assert "hunter2" not in message

    flow.apply(sink(login, flow.name, tls={"ca": certificates.ca.certificate}))
    sql = "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = "
    wait_for(lambda: postgres.rows(sql + "'weir'") == [(True,)])


def test_each_row_comes_once_through_a_late_start_outages_and_crashes(flow, postgres, login):
    postgres.execute(f"CREATE TABLE {flow.name} (id serial, n int)")
    sql, sent = f"SELECT n FROM {flow.name} ORDER BY id", 0

    def send():
        nonlocal sent
        flow.send(numbered(sent, sent := sent + 3000))

    with Link(postgres.port) as link:
        url = postgres.url.replace(str(postgres.port), str(link.port))
        link.cut()
        # With so few checkpoints, a crash takes the sink back behind rows that it has written.
        flow.apply(sink(login, flow.name, url=url), checkpoint_interval="1h")
        send()
        flow.wait_until_told(f"cannot write to postgres://127.0.0.1:{link.port}/plant")
        link.mend()
        for fault, mend in [
            (lambda: flow.cluster.kill_worker("cloud-1"), lambda: None),
            (postgres.kill, postgres.start),
            (link.stall, lambda: (flow.cluster.kill_worker("cloud-1"), link.mend())),
            (link.cut, link.mend),
            (lambda: flow.cluster.kill_node("cloud-1"), flow.cluster.start),
        ]:
            wait_for_rows(postgres, sql, sent)
            send()
            fault()
            send()
            time.sleep(0.5)
            mend()
        send()
        assert wait_for_rows(postgres, sql, sent) == [(number,) for number in range(sent)]
        flow.wait_until_well()


def test_a_sink_moves_and_fails_over_with_each_row_once(flow, cluster, postgres, login):
    postgres.execute(f"CREATE TABLE {flow.name} (id serial, n int)")
    sql = f"SELECT n FROM {flow.name} ORDER BY id"
    flow.apply(sink(login, flow.name, pin=None), failover=True, placement={"db": "cloud-1"})
    for start, node in [(0, "cloud-2"), (5000, "cloud-1"), (10_000, "cloud-2")]:
        flow.send(numbered(start, start + 5000))
        cluster.run("migrate", f"{flow.name}/db", "--to", node)
    wait_for(lambda: flow.operator("db")["copied"])

    # A frozen node comes back with events in hand, and must not write them.
    flow.send(numbered(15_000, 20_000))
    wait_for_rows(postgres, sql, 15_001)
    cluster.freeze_node("cloud-2")
    wait_for(lambda: flow.operator("db")["node"] == "cloud-1", timeout=90)
    flow.send(numbered(20_000, 21_000))
    wait_for_rows(postgres, sql, 21_000)
    cluster.thaw_node("cloud-2")
    cluster.start()
    flow.send(numbered(21_000, 22_000))
    assert wait_for_rows(postgres, sql, 22_000) == [(number,) for number in range(22_000)]


def test_a_sink_does_not_move_to_a_node_that_cannot_reach_its_server(flow, postgres, login):
    postgres.execute(f"CREATE TABLE {flow.name} (n int)")
    flow.apply(sink(login, flow.name, pin=None), placement={"db": "cloud-1"})
    postgres.stop()
    done = flow.cluster.run("migrate", f"{flow.name}/db", "--to", "cloud-2", check=False)
    assert "on cloud-2, cannot write to postgres://" in done.stderr
    assert flow.operator("db")["node"] == "cloud-1"


def test_annotate_refreshes_its_table_and_keeps_it_while_the_database_is_away(
    flow, postgres, login
):
    postgres.execute(f"""
        CREATE TABLE {flow.name} (id int, room text, limits int[]);
        INSERT INTO {flow.name} VALUES (7, 'dock', '{{1,2}}')""")

    def annotate(query):
        config = {**login, "key": "sensor", "table_key": "id", "query": query, "refresh": "300ms"}
        return step("place", "annotate", config, pin="edge-1")

    def look_up(sensor):
        before = len(flow.read())
        flow.send([{"sensor": sensor}])
        return flow.wait(before + 1)[before]

    for query, cause in [
        ("SELECT * FROM missing", '"missing" does not exist'),
        (f"SELECT room FROM {flow.name}", "no column `id`"),
        (f"DELETE FROM {flow.name} RETURNING *", "syntax error"),
        (f"SELECT 1 AS id; DROP TABLE {flow.name}", "multiple commands"),
    ]:
        assert cause in flow.refusal(annotate(query))
    flow.apply(annotate(f"SELECT * FROM {flow.name} -- all of it"))
    assert look_up(7) == {"sensor": 7, "room": "dock", "limits": [1, 2]}
    assert look_up(8) == {"sensor": 8, "room": None, "limits": None}
    postgres.execute(f"UPDATE {flow.name} SET room = 'yard'")
    wait_for(lambda: look_up("7")["room"] == "yard")

    postgres.kill()
    flow.wait_until_told("goes on with its last copy", "warnings")
    flow.cluster.kill_worker("edge-1")
    assert look_up(7)["room"] == "yard"
    postgres.start()
    postgres.execute(f"UPDATE {flow.name} SET room = 'roof'")
    wait_for(lambda: look_up(7)["room"] == "roof")


def test_annotate_waits_for_a_database_that_starts_late(flow, postgres, login):
    postgres.stop()
    config = {**login, "key": "n", "query": "SELECT 0 AS n, 'zero' AS word"}
    flow.apply(step("place", "annotate", config, pin="edge-1"))
    flow.send(numbered(0, 1))
    flow.wait_until_told("cannot query")
    postgres.start()
    assert flow.wait(1) == [{"n": 0, "word": "zero"}]
