"""Sets the topology's load. Every move and every limit is the control loop's."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from string import Template

from children import Children
from example import Say
from local_weir import LocalWeir, unique_name
from storm_build import VERSION, storm_home
from storm_cluster import StormCluster
from story import Story
from summary import Summary, summarise
from temperatures import Feed, final_verdict
from tools import find_weir

_OPERATORS = ("read", "parse", "filter", "store")
_INTERVAL_SECONDS = 2.0
_CALM_RATE = 500
_SURGE_RATE = 4000


def tell(children: Children, folder: Path, say: Say) -> Summary:
    binary, name = find_weir(), unique_name("alarms")
    storm_home()
    readings, output, sockets = folder / "readings.csv", folder / "alarms.csv", folder / "sockets"
    sockets.mkdir()
    weir = LocalWeir(
        children, binary, folder / "weir", _INTERVAL_SECONDS, ["--engine-sockets", sockets]
    )
    story = Story(weir, name, list(pairwise(_OPERATORS)), say)
    story.introduce(f"Storm {VERSION} (ZooKeeper, Nimbus and three supervisors)")
    say("The topology parses readings and stores the hot ones, the hottest first.\n")
    storm = StormCluster(children, folder / "storm", sockets, "cloud-1")
    for node in weir.sites():
        storm.add_supervisor(node)
    storm.wait_until_ready()
    pipeline = Template(Path(__file__).with_name("pipeline.yaml").read_text())
    (folder / "pipeline.yaml").write_text(pipeline.substitute(NAME=name))

    with Feed(readings) as feed:
        storm.run("weir.example.Alarms", name, readings, output)
        story.narrate("The topology is submitted, and waits for Weir's plan.")
        weir.call("apply", folder / "pipeline.yaml")
        feed.rate = _CALM_RATE
        story.narrate(f"edge-1 reads {feed.rate} events/s and sends them all to cloud-1.")
        started_on = weir.status(name)["placement"]
        calm = story.watch_until("a move", lambda _: story.has_moved(), 300)
        before = [sample for sample in calm if sample.status["placement"] == started_on]
        after = story.watch(10)
        feed.rate = _SURGE_RATE
        story.narrate(f"The load surges to {feed.rate} events/s.")
        surge = story.watch(10)
    verdict = final_verdict(readings, output)
    summary = summarise(story, before, after, surge, verdict, "alarms")
    # Storm delivers at least once.
    text = f"{summary.text}\nStorm replays what a move interrupts, so only a loss is a failure."
    return replace(summary, text=text, succeeded=verdict.events_out > 0 and not verdict.lost)
