import collections
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import plant
from cluster import wait_for

COPY = """  - {name: copy, kind: file-sink, pin: edge-1, config: {path: signals.jsonl}}
dead_letters: bad
cpu_limit: {min: 300m}
streams:
  - {from: line-signals, to: copy}
  - {from: meter-signals, to: copy}
"""


def test_each_row_comes_once_after_a_cut_link_and_a_crash_on_both_sides(cluster, postgres, kafka):
    def wait_for_more():
        known = len(plant.in_postgres(postgres))
        wait_for(lambda: len(plant.in_postgres(postgres)) >= known + 8, timeout=120)

    with plant.Plant() as simulated:
        file = simulated.install(postgres, kafka, cluster.work)
        # The gateway also keeps each reading, from which the summaries are worked out again here.
        file.write_text(file.read_text().replace("dead_letters: bad\nstreams:\n", COPY))
        cluster.run("apply", file)
        wait_for_more()
        first_tick = simulated.ticks
        placement = cluster.status("plant")["placement"]
        cluster.link.cut()
        time.sleep(3)
        cluster.kill_node("edge-1")
        cluster.start_node("edge-1")
        time.sleep(3)
        cluster.link.mend()
        wait_for_more()
        for node in {placement["table"], placement["topic"]}:
            cluster.kill_node(node)
        postgres.kill()
        postgres.start()
        cluster.start()
        wait_for_more()
        ticks, end = simulated.ticks - first_tick, time.time() * 1000 // 2000 * 2000 + 2000

        def until_the_end(read, server):
            def has_passed(rows):
                return len({row[0] for row in rows if row[1] >= end}) == 4

            return [row for row in wait_for(lambda: read(server), 120, has_passed) if row[1] < end]

        rows = until_the_end(plant.in_postgres, postgres)
        assert until_the_end(plant.in_kafka, kafka) == rows

    windows = collections.defaultdict(list)
    for line in (cluster.work / "signals.jsonl").read_text().split("\n")[:-1]:
        reading = json.loads(line)
        if reading["timestamp"] < end:
            windows[reading["signal"], reading["timestamp"] // 2000 * 2000].append(reading["value"])
    values = {key: [own for own in found if own is not None] for key, found in windows.items()}
    assert rows == sorted((*key, len(own), max(own, default=None)) for key, own in values.items())
    # The server has kept the changes of the time when the gateway was down.
    assert sum(row[2] for row in rows if row[0] == "line.speed") >= ticks


def test_one_command_runs_the_example():
    command = [sys.executable, Path(plant.__file__).with_name("run"), "--seconds", "10"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(set(re.findall(r"  (\w+\.\w+) +\d+ readings", done.stdout))) == 4
    assert "0 came twice" in done.stdout
