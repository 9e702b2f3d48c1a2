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
from weir.v1.operator_pb2 import (
    ProcessRequest,
    ProcessResponse,
    RestoreRequest,
    RestoreResponse,
    SnapshotRequest,
    SnapshotResponse,
)

_LOGGED_TRACEBACKS = 5
_REJECTION_BYTES = MAX_REASON_BYTES + 2 * FIELD_OVERHEAD_BYTES


class OperatorService:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._failures = 0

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

    def _process(self, request: ProcessRequest, _: grpc.ServicerContext) -> ProcessResponse:
        response = ProcessResponse()
        process, add_result = self._instance.process, response.results.add
        # Whatever the outputs take, there must be room left to reject each input.
        room = MAX_RESPONSE_BYTES - len(request.inputs) * _REJECTION_BYTES
        for item in request.inputs:
            try:
                records, room = process(item.record, item.sender, room)
            except Exception as error:
                add_result(rejection=reason_for(error))
                if not isinstance(error, Reject):
                    self._log_failure()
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


def _fail(context: grpc.ServicerContext, message: str) -> NoReturn:
    traceback.print_exc()
    context.abort(grpc.StatusCode.INTERNAL, message)
