"""`weir.v1.OperatorService`, served by a running operator."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

import grpc

from weir._instance import Instance
from weir._key import Entry
from weir._keyed_instance import KeyedInstance
from weir._records import FIELD_OVERHEAD_BYTES, MAX_RESPONSE_BYTES
from weir._rejections import MAX_REASON_BYTES, Reject, reason_for
from weir._undo import UndoError
from weir.v1.operator_pb2 import (
    KeyChange,
    KeyState,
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
# A KeyChange, its index and its value are a field each, and a timer is a tag and a double.
_CHANGE_BYTES = 3 * FIELD_OVERHEAD_BYTES + 9
_NO_KEY = "the operator is keyed, so set `config.key` in the pipeline to the fields of its key"


class OperatorService:
    def __init__(self, instance: Instance | KeyedInstance) -> None:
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
        # Whatever the outputs take, there must be room left to reject each input.
        room = MAX_RESPONSE_BYTES - len(request.inputs) * _REJECTION_BYTES
        if isinstance(self._instance, KeyedInstance):
            return self._process_keyed(self._instance, request, room)
        return self._process_plain(self._instance, request, room, context)

    def _process_plain(
        self, instance: Instance, request: ProcessRequest, room: int, context: grpc.ServicerContext
    ) -> ProcessResponse:
        response = ProcessResponse()
        process, add_result = instance.process, response.results.add
        instance.undo_seconds = 0.0
        for item in request.inputs:
            if item.is_timer:
                # An earlier, keyed version of the program set it, and it means nothing to this one.
                add_result()
                continue
            try:
                records, room = process(item.record, item.sender, room)
            except UndoError as error:
                _fail(context, str(error))
            except Exception as error:
                add_result(rejection=reason_for(error))
                self._log_failure(error)
                self._log_slow_undo(instance)
            else:
                add_result(records=records)
        return response

    def _process_keyed(
        self, instance: KeyedInstance, request: ProcessRequest, room: int
    ) -> ProcessResponse:
        if not request.states:
            return ProcessResponse(results=[{"rejection": _NO_KEY}] * len(request.inputs))
        response = ProcessResponse()
        add_result = response.results.add
        entries = [_entry_of(state) for state in request.states]
        room -= len(entries) * _CHANGE_BYTES
        for item in request.inputs:
            entry = entries[item.state]
            try:
                if item.is_timer:
                    records, room = instance.process_timer(entry, room)
                else:
                    records, room = instance.process(entry, item.record, item.sender, room)
            except Exception as error:
                add_result(rejection=reason_for(error))
                self._log_failure(error)
            else:
                add_result(records=records)
        for index, entry in enumerate(entries):
            if entry.state_has_changed or entry.timer_has_changed:
                _describe(entry, response.changes.add(state=index))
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

    def _log_failure(self, error: Exception) -> None:
        if isinstance(error, Reject):
            return
        # A bug tends to fail every record, which would drown the log.
        self._failures += 1
        if self._failures <= _LOGGED_TRACEBACKS:
            traceback.print_exc()
        if self._failures == _LOGGED_TRACEBACKS:
            print("No more tracebacks are logged; dead letters give the reasons.", file=sys.stderr)

    def _log_slow_undo(self, instance: Instance) -> None:
        if instance.undo_seconds > _SLOW_UNDO_SECONDS and not self._has_told_of_slow_undo:
            self._has_told_of_slow_undo = True
            print(
                "Undoing rejected records is slow, since the state is large. If the function"
                " rejects before it changes the state, give `weir.operator` `undo=False`.",
                file=sys.stderr,
            )


def _entry_of(state: KeyState) -> Entry:
    timer_seconds = state.timer_seconds if state.HasField("timer_seconds") else None
    return Entry(state.key, state.value, timer_seconds)


def _describe(entry: Entry, change: KeyChange) -> None:
    if entry.state_has_changed:
        change.value = entry.data
    if entry.timer_has_changed:
        if entry.timer_seconds is None:
            change.cancel_timer = True
        else:
            change.timer_seconds = entry.timer_seconds


def _fail(context: grpc.ServicerContext, message: str) -> NoReturn:
    traceback.print_exc()
    context.abort(grpc.StatusCode.INTERNAL, message)
