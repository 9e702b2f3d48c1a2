"""Sets the job's load. Every move and every limit is the control loop's."""

import json
import shutil
from itertools import pairwise
from pathlib import Path
from string import Template

from children import Children
from example import Say
from flink_build import VERSION, job_jar
from flink_cluster import FlinkCluster
from local_weir import LocalWeir, unique_name
from readings import Feed, final_verdict
from story import Story
from summary import Summary, summarise
from tools import find_weir

_OPERATORS = ("read", "filter", "count", "average", "store")
_INTERVAL_SECONDS = 2.0
_CALM_RATE = 2000
_SURGE_RATE = 20_000


def _write_pipeline(folder: Path, **values: object) -> Path:
    template = Template(Path(__file__).with_name("pipeline.yaml").read_text())
    quoted = {key: json.dumps(str(value)) for key, value in values.items()}
    (folder / "pipeline.yaml").write_text(template.substitute(quoted))
    return folder / "pipeline.yaml"


def tell(children: Children, folder: Path, say: Say) -> Summary:
    binary, jar, name = find_weir(), job_jar(), unique_name("averages")
    readings, output = folder / "readings.csv", folder / "averages"
    flink = FlinkCluster(children, folder / "flink", name)
    weir = LocalWeir(children, binary, folder / "weir", _INTERVAL_SECONDS)
    for node in weir.sites():
        flink.add_task_manager(node)
    flink.wait_until_ready()
    shutil.copyfile(jar, weir.folder / "averages.jar")
    pipeline = _write_pipeline(folder, NAME=name, REST=flink.url, INPUT=readings, OUTPUT=output)

    story = Story(weir, name, list(pairwise(_OPERATORS)), say)
    story.introduce(f"Flink {VERSION} (a JobManager and three TaskManagers)")
    say(f"Flink's own pages are at {flink.url}")
    say("The job drops outliers, counts by sensor, and stores the average of every five.\n")
    with Feed(readings, rate=0) as feed:
        weir.call("apply", pipeline)
        feed.rate = _CALM_RATE
        story.narrate(f"edge-1 reads {feed.rate} events/s and sends them all to cloud-1.")
        started_on = weir.status(name)["placement"]
        calm = story.watch_until("a move", lambda _: story.has_moved(), 180)
        before = [sample for sample in calm if sample.status["placement"] == started_on]
        after = story.watch(7)
        feed.rate = _SURGE_RATE
        story.narrate(f"The load surges to {feed.rate} events/s.")
        surge = story.watch(8)
    return summarise(story, before, after, surge, final_verdict(readings, output), "averages")
