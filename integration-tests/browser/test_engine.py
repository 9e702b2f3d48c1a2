"""The dashboard of a pipeline that the `process` engine runs."""

import re
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from audits import assert_fits_phones
from harness import Cluster

LINE = re.compile(r"^M[\d. ]+L[\d. ]+")
STARTED = time.monotonic()


class Metrics(BaseHTTPRequestHandler):
    """A service that takes 100 requests a second, each within 50 ms, on a tenth of a core."""

    def do_GET(self):
        seconds = time.monotonic() - STARTED
        staged = self.server.cgroup / "staged"
        staged.write_text(f"usage_usec {int(seconds * 100_000)}\nthrottled_usec 0\n")
        staged.replace(self.server.cgroup / "cpu.stat")
        count = int(seconds * 100)
        lines = [f'job_seconds_bucket{{le="{le}"}} {count}' for le in ("0.05", "0.25", "1", "+Inf")]
        lines += [f"job_seconds_sum {count * 0.02}", f"job_seconds_count {count}", ""]
        body = "\n".join(lines).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def service(tmp_path):
    """Its cgroup is a plain directory, so that the test needs no privileges."""
    with HTTPServer(("127.0.0.1", 0), Metrics) as server:
        server.cgroup = tmp_path / "cgroup"
        server.cgroup.mkdir()
        files = {"cpu.max": "70000 100000", "cpu.stat": "usage_usec 0", "cgroup.procs": ""}
        for name, text in files.items():
            (server.cgroup / name).write_text(text)
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def adopter(service, tmp_path_factory):
    flags = ("--allow-cgroup", str(service.cgroup))
    cluster = Cluster(tmp_path_factory.mktemp("adopter"), flags=flags)
    try:
        yield cluster
    finally:
        cluster.stop()


# The page comes last, so that it closes before the cluster stops.
def test_a_process_is_shown_like_any_pipeline(service, adopter, page):
    config = {
        "cgroup": str(service.cgroup),
        "metrics": f"http://127.0.0.1:{service.server_port}/metrics",
        "histogram": "job_seconds",
    }
    engine = {"kind": "process", "pin": "cloud-1", "config": config}
    pipeline = {"name": "api", "mode": "advise", "slo": {"p95": "250ms"}, "engine": engine}
    adopter.apply(pipeline)
    page.goto(adopter.dashboard)

    title = page.locator("#summary .title")
    expect(title).to_contain_text("1 operator · process engine · revision 1 · advises only")
    expect(title.locator(".badge")).to_have_text("On time")
    expect(page.locator(".operator[data-operator=process]")).to_have_attribute(
        "data-node", "cloud-1"
    )
    expect(page.locator(".tile", has_text="CPU")).to_contain_text("limit 700m on cloud-1")
    expect(page.locator("#latency .line")).to_have_attribute("d", LINE)
    expect(page.locator("#latency .objective")).to_have_text("objective 250 ms")
    expect(page.locator("#cpu [data-node=cloud-1]")).to_contain_text(re.compile(r"\d+m of 700m"))
    expect(page.locator("#breakdown .empty")).to_contain_text("At process, p95 is")
    expect(page.locator("main")).not_to_contain_text(re.compile(r"undefined|NaN|\(\)"))

    page.locator(".entry", has_text="Advised").first.click()
    expect(page.locator("#decision .subject")).to_have_text("About the pipeline api")
    page.keyboard.press("Escape")

    adopter.apply({**pipeline, "slo": {"p95": "1s"}})
    expect(page.locator(".change")).to_have_text(["slo.p95: 250 ms → 1 s"])
    assert_fits_phones(page)
