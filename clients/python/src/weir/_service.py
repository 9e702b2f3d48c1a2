"""`weir.v1.OperatorService`, served by a running operator."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

import grpc

from weir._instance import Instance
from weir._records import FIELD_OVERHEAD_BYTES, MAX_RESPONSE_BYTES
from weir._rejections import MAX_REASON_BYTES, Reject, reason_for
from weir._undo import UndoError
from weir.v1.operator_pb2 import (
    ProcessRequest,
    ProcessResponse,
    RestoreRequest,
    RestoreResponse,
    SnapshotRequest,
    SnapshotResponse,
)

_LOGGED_TRACEBACKS = 5
_SLOW_UNDO_SECONDS = 1.0
_REJECTION_BYTES = MAX_REASON_BYTES + 2 * FIELD_OVERHEAD_BYTES


class OperatorService:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._failures = 0
        self._has_told_of_slow_undo = False

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            "weir.v1.OperatorService",
            {
                "Process": grpc.unary_unary_rpc_method_handler(
                    self._process, ProcessRequest.FromString, ProcessResponse.SerializeToString
                ),
                "Snapshot": grpc.unary_stream_rpc_method_handler(
                    self._snapshot, SnapshotRequest.FromString, SnapshotResponse.SerializeToString
                ),
                "Restore": grpc.stream_unary_rpc_method_handler(
                    self._restore, RestoreRequest.FromString, RestoreResponse.SerializeToString
                ),
            },
        )

    def _process(self, request: ProcessRequest, context: grpc.ServicerContext) -> ProcessResponse:
        response = ProcessResponse()
        process, add_result = self._instance.process, response.results.add
        # Whatever the outputs take, there must be room left to reject each input.
        room = MAX_RESPONSE_BYTES - len(request.inputs) * _REJECTION_BYTES
        self._instance.undo_seconds = 0.0
        for item in request.inputs:
            try:
                records, room = process(item.record, item.sender, room)
            except UndoError as error:
                _fail(context, str(error))
            except Exception as error:
                add_result(rejection=reason_for(error))
                if not isinstance(error, Reject):
                    self._log_failure()
                self._log_slow_undo()
            else:
                add_result(records=records)
        return response

    def _snapshot(
        self, _: SnapshotRequest, context: grpc.ServicerContext
    ) -> Iterator[SnapshotResponse]:
        try:
            for piece in self._instance.snapshot():
                yield SnapshotResponse(data=piece)
        except Exception as error:
            _fail(context, f"cannot encode the state: {reason_for(error)}")

    def _restore(
        self, requests: Iterator[RestoreRequest], context: grpc.ServicerContext
    ) -> RestoreResponse:
        try:
            self._instance.restore(request.data for request in requests)
        except Exception as error:
            _fail(context, f"cannot restore the state: {reason_for(error)}")
        return RestoreResponse()

    def _log_failure(self) -> None:
        # A bug tends to fail every record, which would drown the log.
        self._failures += 1
        if self._failures <= _LOGGED_TRACEBACKS:
            traceback.print_exc()
        if self._failures == _LOGGED_TRACEBACKS:
            print("No more tracebacks are logged; dead letters give the reasons.", file=sys.stderr)

    def _log_slow_undo(self) -> None:
        if self._instance.undo_seconds > _SLOW_UNDO_SECONDS and not self._has_told_of_slow_undo:
            self._has_told_of_slow_undo = True
            print(
                "Undoing rejected records is slow, since the state is large. If the function"
                " rejects before it changes the state, give `weir.operator` `undo=False`.",
                file=sys.stderr,
            )


def _fail(context: grpc.ServicerContext, message: str) -> NoReturn:
    traceback.print_exc()
    context.abort(grpc.StatusCode.INTERNAL, message)
