"""The client of `weir.v1.AnalyzerService`, and of the `FileService` beside it."""

import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from weir._client import carried
from weir._client.base import CHANGE_SECONDS, READ_SECONDS, Client, OpenStream
from weir._client.decision_watch import DecisionWatch
from weir._client.messages import Json, to_message
from weir._client.tls import StrPath
from weir.v1 import analyzer_pb2 as pb
from weir.v1 import files_pb2, fleet_pb2
from weir.v1.pipeline_pb2 import Pipeline
from weir.v1.savings_pb2 import GetSavingsRequest, GetSavingsResponse
from weir.v1.watch_pb2 import LogLine, ReplicaState, StateQuery, Tap, TappedEvent

_Only = Literal["actions", "moves"] | None
_PageRequest = pb.ListNodesRequest | pb.ListPipelinesRequest | pb.ListDecisionsRequest
_Page = TypeVar("_Page", pb.ListNodesResponse, pb.ListPipelinesResponse, pb.ListDecisionsResponse)


class Analyzer(Client):
    """Runs pipelines, and tells what was decided. Its default address is WEIR_SERVER."""

    _SERVICE = "AnalyzerService"
    _ROLE = "analyzer"
    _DEFAULT_ADDRESS = "127.0.0.1:7700"

    def apply_pipeline(
        self,
        pipeline: Pipeline | Json,
        *,
        files_from: StrPath | None = None,
        dry_run: bool = False,
        drop_state: bool = False,
    ) -> pb.ApplyPipelineResponse:
        """Creates or updates a pipeline, and returns once it runs.

        With `files_from`, the files that its operators carry are read from that directory, and
        uploaded unless the analyzer has them. Without it, each operator's `files` stays as it is.
        An update that cannot keep an operator's state raises `FailedPrecondition`, unless
        `drop_state` allows the loss.
        """
        [message] = self._with_files([pipeline], files_from, dry_run)
        request = pb.ApplyPipelineRequest(pipeline=message, dry_run=dry_run, drop_state=drop_state)
        return self._call("ApplyPipeline", request, pb.ApplyPipelineResponse, CHANGE_SECONDS)

    def read_pipeline(self, path: StrPath) -> Pipeline:
        """Has the analyzer read and check a pipeline's file. A fault in it raises
        `InvalidArgument`, whose message has the line."""
        request = pb.ReadPipelineRequest(
            file_name=os.fspath(path), contents=Path(path).read_bytes()
        )
        return self._call("ReadPipeline", request, pb.ReadPipelineResponse).pipeline

    def apply_file(
        self, path: StrPath, *, dry_run: bool = False, drop_state: bool = False
    ) -> pb.ApplyPipelineResponse:
        """Applies a pipeline's YAML or JSON file with its carried files, as `weir apply` does."""
        return self.apply_pipeline(
            self.read_pipeline(path),
            files_from=Path(path).parent,
            dry_run=dry_run,
            drop_state=drop_state,
        )

    def apply(
        self,
        pipelines: Iterable[Pipeline | Json] = (),
        *,
        fleet: fleet_pb2.Fleet | Json | None = None,
        files_from: StrPath | None = None,
        prune: bool = False,
        dry_run: bool = False,
        retry: bool = False,
        drop_state: bool = False,
    ) -> pb.ApplyResponse:
        """Stores pipelines and a fleet, all or nothing. `get_rollout` follows what comes of it.

        `prune` deletes every pipeline that is not given and, with a `fleet`, what that does not
        list. `retry` goes on with a halted rollout. `files_from` and `drop_state` are as for
        `apply_pipeline`.
        """
        request = pb.ApplyRequest(
            fleet=None if fleet is None else to_message(fleet_pb2.Fleet, fleet),
            pipelines=self._with_files(pipelines, files_from, dry_run),
            prune=prune,
            dry_run=dry_run,
            retry=retry,
            drop_state=drop_state,
        )
        return self._call("Apply", request, pb.ApplyResponse, CHANGE_SECONDS)

    def get_rollout(self, name: str) -> pb.GetRolloutResponse:
        """How far a pipeline's newest revision has got, and the revisions that are kept."""
        return self._call("GetRollout", pb.GetRolloutRequest(name=name), pb.GetRolloutResponse)

    def rollback(
        self,
        name: str,
        *,
        to_revision: int | None = None,
        dry_run: bool = False,
        drop_state: bool = False,
    ) -> pb.RollbackResponse:
        """Stores an earlier revision as the newest, by default the last good one that differs.
        Like `apply`, it does not wait for the rollout, and needs `drop_state` to lose state."""
        request = pb.RollbackRequest(
            name=name, to_revision=to_revision, dry_run=dry_run, drop_state=drop_state
        )
        return self._call("Rollback", request, pb.RollbackResponse, CHANGE_SECONDS)

    def delete_pipeline(self, name: str) -> pb.DeletePipelineResponse:
        """Stops a pipeline and its instances, and drops their state and the events on their way."""
        request = pb.DeletePipelineRequest(name=name)
        return self._call("DeletePipeline", request, pb.DeletePipelineResponse, CHANGE_SECONDS)

    def pause_pipeline(self, name: str, *, resume: bool = False) -> pb.PausePipelineResponse:
        """Stops a pipeline's sources from reading, or with `resume` lets them go on."""
        request = pb.PausePipelineRequest(pipeline=name, resume=resume)
        return self._call("PausePipeline", request, pb.PausePipelineResponse, CHANGE_SECONDS)

    def list_dead_letters(
        self, pipeline: str, operator: str = "", *, limit: int = 20
    ) -> pb.ListDeadLettersResponse:
        """The newest dead letters of a pipeline, or of one of its operators."""
        request = pb.ListDeadLettersRequest(pipeline=pipeline, operator=operator, limit=limit)
        return self._call("ListDeadLetters", request, pb.ListDeadLettersResponse)

    def redrive_dead_letters(
        self, pipeline: str, operator: str = "", *, into: str = ""
    ) -> pb.RedriveDeadLettersResponse:
        """Gives each dead letter once more to the operator that rejected it, or to `into`."""
        request = pb.RedriveDeadLettersRequest(pipeline=pipeline, operator=operator, into=into)
        response = pb.RedriveDeadLettersResponse
        return self._call("RedriveDeadLetters", request, response, CHANGE_SECONDS)

    def migrate_operator(self, pipeline: str, operator: str, *, to: str) -> pb.Migration:
        """Moves an operator to a node, and holds it there until it is released."""
        request = pb.MigrateOperatorRequest(pipeline=pipeline, operator=operator, to=to)
        response = pb.MigrateOperatorResponse
        return self._call("MigrateOperator", request, response, CHANGE_SECONDS).migration

    def release_operator(self, pipeline: str, operator: str) -> bool:
        """Lets the control loop move an operator again. Returns whether it was held."""
        request = pb.ReleaseOperatorRequest(pipeline=pipeline, operator=operator)
        return self._call("ReleaseOperator", request, pb.ReleaseOperatorResponse).was_held

    def drain_node(
        self, node: str, *, undo: bool = False, lost: bool = False
    ) -> pb.DrainNodeResponse:
        """Closes a node and moves operators off it. A move that failed carries an `error`."""
        request = pb.DrainNodeRequest(node=node, undo=undo, lost=lost)
        return self._call("DrainNode", request, pb.DrainNodeResponse, CHANGE_SECONDS)

    def invite_node(
        self,
        name: str,
        *,
        site: str = "",
        labels: Mapping[str, str] | None = None,
        valid_for_seconds: float | None = None,
    ) -> fleet_pb2.InviteNodeResponse:
        """Makes the `token` with which one gateway joins, once, by default within an hour."""
        request = fleet_pb2.InviteNodeRequest(
            name=name, site=site, labels=labels, valid_for_seconds=valid_for_seconds
        )
        return self._call("InviteNode", request, fleet_pb2.InviteNodeResponse, CHANGE_SECONDS)

    def remove_node(self, name: str, *, force: bool = False) -> pb.RemoveNodeResponse:
        """Revokes a node and frees its name. A connected one is drained first, unless `force`."""
        request = pb.RemoveNodeRequest(name=name, force=force)
        return self._call("RemoveNode", request, pb.RemoveNodeResponse, CHANGE_SECONDS)

    def get_status(
        self, pipeline: str = "", *, brief: bool = False, nearby: bool = False
    ) -> pb.GetStatusResponse:
        """The fleet, with one pipeline or all.

        `brief` leaves out links, and each pipeline's metrics, workers and most of its definition.
        `nearby` keeps only the nodes at the sites that these pipelines use.
        """
        request = pb.GetStatusRequest(pipeline=pipeline, brief=brief, nearby=nearby)
        return self._call("GetStatus", request, pb.GetStatusResponse)

    def list_nodes(self, *, page_size: int | None = None) -> Iterator[pb.NodeStatus]:
        """Every node, by name. Pages are fetched as they are needed."""
        request = pb.ListNodesRequest(page_size=page_size)
        for page in self._pages("ListNodes", request, pb.ListNodesResponse):
            yield from page.nodes

    def list_pipelines(self, *, page_size: int | None = None) -> Iterator[pb.PipelineStatus]:
        """Every pipeline, by name. Pages are fetched as they are needed."""
        request = pb.ListPipelinesRequest(page_size=page_size)
        for page in self._pages("ListPipelines", request, pb.ListPipelinesResponse):
            yield from page.pipelines

    def explain_pipeline(self, pipeline: str) -> pb.ExplainPipelineResponse:
        """Where a pipeline's latency goes, and what the tuner has learned of it."""
        request = pb.ExplainPipelineRequest(pipeline=pipeline)
        return self._call("ExplainPipeline", request, pb.ExplainPipelineResponse)

    def get_history(
        self, pipeline: str, since_seconds: float | None = None
    ) -> pb.GetHistoryResponse:
        """A pipeline's recent intervals, oldest first. A longer time comes at a coarser step."""
        request = pb.GetHistoryRequest(pipeline=pipeline, since_seconds=since_seconds)
        return self._call("GetHistory", request, pb.GetHistoryResponse)

    def get_savings(
        self, pipeline: str = "", since_seconds: float | None = None
    ) -> GetSavingsResponse:
        """What one pipeline or all have taken, beside static limits. The default is a day."""
        request = GetSavingsRequest(pipeline=pipeline, since_seconds=since_seconds)
        return self._call("GetSavings", request, GetSavingsResponse)

    def get_scenario(self, pipeline: str = "") -> pb.GetScenarioResponse:
        """One pipeline or all, as measured, in a `scenario` for `weir.Planner`."""
        request = pb.GetScenarioRequest(pipeline=pipeline)
        return self._call("GetScenario", request, pb.GetScenarioResponse)

    def list_decisions(
        self, pipeline: str = "", *, only: _Only = None, page_size: int | None = None
    ) -> Iterator[pb.Decision]:
        """Decisions, newest first. Pages are fetched as they are needed."""
        request = pb.ListDecisionsRequest(
            pipeline=pipeline, filter=_decision_filter(only), page_size=page_size
        )
        for page in self._pages("ListDecisions", request, pb.ListDecisionsResponse):
            yield from page.decisions

    def watch_decisions(
        self,
        pipeline: str = "",
        *,
        only: _Only = None,
        resume_token: str = "",
        retries: int = 15,
        timeout: float | None = None,
    ) -> DecisionWatch:
        """Decisions as they are made and as they change, from this call on or from `resume_token`.

        When the analyzer goes away, the watch resumes where it was. It raises `Unavailable` after
        `retries` failures in a row, by default about 50 seconds of them, and `DeadlineExceeded`
        `timeout` seconds after this call.
        """
        wanted = _decision_filter(only)
        if not resume_token:
            # Without a token, a stream that broke before its first decision would leave a gap.
            now = pb.ListDecisionsRequest(page_size=1)
            resume_token = self._call("ListDecisions", now, pb.ListDecisionsResponse).resume_token

        def open_stream(token: str, left: float | None) -> OpenStream[pb.WatchDecisionsResponse]:
            request = pb.WatchDecisionsRequest(pipeline=pipeline, filter=wanted, resume_token=token)
            return self._open_stream("WatchDecisions", request, pb.WatchDecisionsResponse, left)

        return DecisionWatch(open_stream, resume_token, retries, timeout)

    def get_decision(self, id: int, *, with_inputs: bool = False) -> pb.GetDecisionResponse:
        """One decision, with its explanation and its spans."""
        request = pb.GetDecisionRequest(id=id, with_inputs=with_inputs)
        return self._call("GetDecision", request, pb.GetDecisionResponse)

    def approve_decision(self, id: int) -> pb.Decision:
        """Carries out advice, and returns the new decision once that is done."""
        request, response = pb.ApproveDecisionRequest(id=id), pb.ApproveDecisionResponse
        return self._call("ApproveDecision", request, response, CHANGE_SECONDS).decision

    def tail_events(
        self, pipeline: str, operator: str = "", *, output: str = "", timeout: float | None = None
    ) -> Generator[TappedEvent, None, None]:
        """Events as they leave an operator, from the first `next` until it is closed or the
        pipeline is deleted. For dead letters, `output` is "rejected"."""
        request = pb.TailEventsRequest(pipeline=pipeline, tap=Tap(operator=operator, output=output))
        for response in self._read_stream("TailEvents", request, pb.TailEventsResponse, timeout):
            yield from response.events

    def get_logs(
        self,
        pipeline: str,
        *,
        node: str = "",
        last: int | None = None,
        follow: bool = False,
        timeout: float | None = None,
    ) -> Generator[LogLine, None, None]:
        """What a pipeline's workers have printed, and with `follow`, what they go on to print."""
        if timeout is None and not follow:
            timeout = self._deadline(READ_SECONDS)
        request = pb.GetLogsRequest(pipeline=pipeline, node=node, last=last, follow=follow)
        for response in self._read_stream("GetLogs", request, pb.GetLogsResponse, timeout):
            yield from response.lines

    def get_state(
        self,
        pipeline: str,
        operator: str,
        *,
        key: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> list[ReplicaState]:
        """What a running operator holds, by replica. `operator` may also name one replica.

        `key` picks one key: its text, or a text for each of its fields. `limit` is the most
        entries of all replicas together, by default 20. A replica that cannot be shown carries an
        `error`.
        """
        values = [key] if isinstance(key, str) else key
        query = StateQuery(operator=operator, key=values, limit=limit)
        request = pb.GetStateRequest(pipeline=pipeline, query=query)
        return list(self._call("GetState", request, pb.GetStateResponse).replicas)

    def get_backup(self, path: StrPath) -> None:
        """Saves a file for `weir restore`. An older one is replaced only once this one is whole."""
        request, timeout = pb.GetBackupRequest(), self._deadline(CHANGE_SECONDS)
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as directory:
            partial = Path(directory, "backup")
            partial.touch(0o600)
            with partial.open("wb") as file:
                for piece in self._read_stream("GetBackup", request, pb.GetBackupResponse, timeout):
                    file.write(piece.data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)

    def _pages(self, method: str, request: _PageRequest, response: type[_Page]) -> Iterator[_Page]:
        while True:
            page = self._call(method, request, response)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _with_files(
        self, pipelines: Iterable[Pipeline | Json], files_from: StrPath | None, dry_run: bool
    ) -> list[Pipeline]:
        messages = [to_message(Pipeline, pipeline) for pipeline in pipelines]
        paths: dict[str, Path] = {}
        if files_from is not None:
            for message in messages:
                paths |= carried.attach_files(message, Path(files_from))
        if paths and not dry_run:
            self._upload_missing(paths)
        return messages

    def _upload_missing(self, paths: dict[str, Path]) -> None:
        request = files_pb2.FindMissingFilesRequest(sha256=paths)
        response = files_pb2.FindMissingFilesResponse
        missing = self._call("FindMissingFiles", request, response, service="FileService")
        for sha256 in missing.sha256:
            with paths[sha256].open("rb") as file:
                stored = self._send_stream(
                    "PutFile",
                    (files_pb2.PutFileRequest(data=piece) for piece in carried.pieces(file)),
                    files_pb2.PutFileResponse,
                    CHANGE_SECONDS,
                    service="FileService",
                )
            if stored.sha256 != sha256:
                raise OSError(f"{paths[sha256]} changed while it was sent; try again")


def _decision_filter(only: _Only) -> pb.DecisionFilter:
    filters = {
        None: pb.DECISION_FILTER_UNSPECIFIED,
        "actions": pb.DECISION_FILTER_ACTIONS,
        "moves": pb.DECISION_FILTER_MOVES,
    }
    if only not in filters:
        raise ValueError(f"`only` is 'actions', 'moves' or None, not {only!r}")
    return filters[only]
