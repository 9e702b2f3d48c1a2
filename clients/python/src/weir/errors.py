"""What a failed call raises: a class for each status code that Weir uses."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar, cast

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc.error_details_pb2 import BadRequest, PreconditionFailure, ResourceInfo
from grpc_status import rpc_status

_Detail = TypeVar("_Detail", bound=Message)


class ApiError(Exception):
    """A call that did not end with OK. It is raised itself for a code without a subclass."""

    def __init__(
        self, code: grpc.StatusCode, message: str, details: Iterable[Message] = ()
    ) -> None:
        self.code = code
        self.message = message
        self.details = tuple(details)
        super().__init__(code, message)

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    @property
    def field_violations(self) -> list[BadRequest.FieldViolation]:
        """The faults in the request, each with its `field` and a `description`."""
        return [each for detail in self._find(BadRequest) for each in detail.field_violations]

    @property
    def precondition_violations(self) -> list[PreconditionFailure.Violation]:
        """What stood in the way, each with its `type`, `subject` and `description`."""
        return [each for detail in self._find(PreconditionFailure) for each in detail.violations]

    @property
    def resource(self) -> ResourceInfo | None:
        """What was not found, with its `resource_type` and `resource_name`."""
        return next(iter(self._find(ResourceInfo)), None)

    def _find(self, kind: type[_Detail]) -> list[_Detail]:
        return [detail for detail in self.details if isinstance(detail, kind)]


class InvalidArgument(ApiError):
    """The request is wrong in itself. See `field_violations`."""


class NotFound(ApiError):
    """Nothing has that name or id. See `resource`."""


class FailedPrecondition(ApiError):
    """The present state rules it out, and nothing changed. See `precondition_violations`."""


class AlreadyExists(ApiError):
    """A node has that name, and must be removed first."""


class Aborted(ApiError):
    """A change began, failed, and was undone."""


class Unauthenticated(ApiError):
    """The token is unknown, expired or revoked, or the provider refused a sign-in."""


class PermissionDenied(ApiError):
    """The role of the certificate or the token may not call this method."""


class ResourceExhausted(ApiError):
    """The service is busy, or at one of its limits."""


class OutOfRange(ApiError):
    """The request is too large."""


class Unimplemented(ApiError):
    """The address is another service's, or an older release's."""


class Unavailable(ApiError):
    """No connection, a failed TLS handshake, or a service that is stopping."""


class DeadlineExceeded(ApiError):
    """No answer in time. A change that had begun goes on."""


_BY_CODE: dict[grpc.StatusCode, type[ApiError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPrecondition,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExists,
    grpc.StatusCode.ABORTED: Aborted,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.OUT_OF_RANGE: OutOfRange,
    grpc.StatusCode.UNIMPLEMENTED: Unimplemented,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
}


def from_rpc_error(error: grpc.RpcError) -> ApiError:
    """The exception for what gRPC raised, also on a channel of your own."""
    details: list[Message] = []
    # Details that cannot be read must not hide the code and the message.
    with suppress(ValueError, DecodeError):
        status = rpc_status.from_call(cast(grpc.Call, error))
        for packed in status.details if status else ():
            for detail in (BadRequest(), PreconditionFailure(), ResourceInfo()):
                if packed.Unpack(detail):
                    details.append(detail)
    return _BY_CODE.get(error.code(), ApiError)(error.code(), error.details() or "", details)
