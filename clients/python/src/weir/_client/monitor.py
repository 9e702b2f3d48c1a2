"""The client of `weir.v1.MonitorService`."""

from weir._client.base import Client
from weir.v1 import monitor_pb2 as pb


class Monitor(Client):
    """Reads what the agents have measured."""

    _SERVICE = "MonitorService"
    _ROLE = "monitor"
    _DEFAULT_ADDRESS = "127.0.0.1:7701"

    def get_snapshot(self, *, window_seconds: float | None = None) -> pb.Snapshot:
        """Sums up the last 10 seconds, or up to ten minutes."""
        request = pb.GetSnapshotRequest(window_seconds=window_seconds)
        return self._call("GetSnapshot", request, pb.GetSnapshotResponse).snapshot
