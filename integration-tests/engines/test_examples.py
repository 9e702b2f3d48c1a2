import json
import subprocess

import pytest

from local_weir import Json
from tools import CHECKOUT, find_weir

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def demo() -> Json:
    summary: Json = json.loads(
        subprocess.check_output([find_weir(), "demo", "--duration=40s", "--json"])
    )
    return summary


@pytest.mark.parametrize("engine", ["flink", "storm"])
def test_the_loop_tunes_and_moves_the_job_and_the_summary_is_the_demos(
    engine: str, demo: Json
) -> None:
    own = json.loads(subprocess.check_output([CHECKOUT / f"examples/{engine}/run", "--json"]))
    assert (own.keys(), own["after"].keys()) == (demo.keys(), demo["after"].keys())
    assert own["enforcement"] == demo["enforcement"]
    assert own["lost"] == 0 < own["events_out"]
    assert engine == "storm" or own["duplicated"] == own["reordered"] == 0
    assert own["migrations"] > 0 and own["limit_changes"] > 0
    assert own["after"]["wan_bytes_per_s"] < own["before"]["wan_bytes_per_s"]
