"""The client of `weir.v1.TunerService`."""

from collections.abc import Iterable, Mapping

from weir._client.base import Client
from weir._client.messages import Json, to_message
from weir.v1 import tuner_pb2 as pb


class Tuner(Client):
    """Picks CPU limits for any workload. It needs no other service."""

    _SERVICE = "TunerService"
    _ROLE = "tuner"
    _DEFAULT_ADDRESS = "127.0.0.1:7703"

    def tune(
        self,
        *,
        interval_seconds: float,
        nodes: Iterable[pb.TuneNode | Json],
        pipelines: Iterable[pb.TunePipeline | Json],
    ) -> pb.TuneResponse:
        """The limits for the next interval. The tuner takes each call for one more interval, so
        do not repeat one that may have arrived."""
        request = pb.TuneRequest(
            interval_seconds=interval_seconds,
            nodes=[to_message(pb.TuneNode, node) for node in nodes],
            pipelines=[to_message(pb.TunePipeline, pipeline) for pipeline in pipelines],
        )
        return self._call("Tune", request, pb.TuneResponse)

    def get_model(
        self, pipeline: str, *, limits_millicores: Mapping[str, int] | None = None
    ) -> pb.TunerModel:
        """What lay behind the last answer, with a forecast for other limits, by node, if given."""
        request = pb.GetModelRequest(pipeline=pipeline, limits_millicores=limits_millicores)
        return self._call("GetModel", request, pb.GetModelResponse).model
