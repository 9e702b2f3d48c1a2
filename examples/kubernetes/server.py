"""A stand-in for your service. It gives itself requests, and times each from when it was due."""

import os
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate

REQUESTS_PER_SECOND = float(os.environ.get("REQUESTS_PER_SECOND", "50"))
CPU_SECONDS_PER_REQUEST = 0.002
# Later than this, a client would have given up.
TIMEOUT_SECONDS = 5.0
BOUNDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, float("inf")]

counts = [0] * len(BOUNDS)


def work() -> None:
    due = time.monotonic()
    while True:
        due = max(due + random.expovariate(REQUESTS_PER_SECOND), time.monotonic() - TIMEOUT_SECONDS)
        time.sleep(max(0.0, due - time.monotonic()))
        done = time.thread_time() + CPU_SECONDS_PER_REQUEST
        while time.thread_time() < done:
            pass
        latency = time.monotonic() - due
        counts[sum(latency > bound for bound in BOUNDS)] += 1


class Metrics(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        bounds = [str(bound).replace("inf", "+Inf") for bound in BOUNDS]
        lines = [
            f'request_duration_seconds_bucket{{le="{bound}"}} {count}'
            for bound, count in zip(bounds, accumulate(counts), strict=True)
        ]
        page = "\n".join([*lines, f"process_cpu_seconds_total {time.process_time()}", ""]).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes would fill the log."""


if __name__ == "__main__":
    threading.Thread(target=work, daemon=True).start()
    ThreadingHTTPServer(("", 9100), Metrics).serve_forever()
