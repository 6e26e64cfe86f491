"""The one mapping from gRPC's statuses to exceptions."""

from __future__ import annotations

from typing import Any

from google.protobuf import any_pb2, empty_pb2, unknown_fields
from grpc import RpcError, StatusCode

from firebreak import errors

_BY_CODE: dict[int, type[errors.FirebreakError]] = {
    code.value[0]: kind
    for code, kind in {
        StatusCode.CANCELLED: errors.CallCancelledError,
        StatusCode.INVALID_ARGUMENT: errors.InvalidArgumentError,
        StatusCode.DEADLINE_EXCEEDED: errors.DeadlineExceededError,
        StatusCode.NOT_FOUND: errors.NotFoundError,
        StatusCode.ALREADY_EXISTS: errors.AlreadyExistsError,
        StatusCode.PERMISSION_DENIED: errors.PermissionDeniedError,
        StatusCode.RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
        StatusCode.FAILED_PRECONDITION: errors.FailedPreconditionError,
        StatusCode.ABORTED: errors.AbortedError,
        StatusCode.OUT_OF_RANGE: errors.InvalidArgumentError,
        StatusCode.UNIMPLEMENTED: errors.UnimplementedError,
        StatusCode.UNAVAILABLE: errors.UnavailableError,
        StatusCode.UNAUTHENTICATED: errors.AuthenticationError,
    }.items()
}

# The API has no code for an errno, but the guest's agent ends its message with the usual words for one.
GUEST = "in the sandbox: "
_BY_ENDING: dict[tuple[type[errors.FirebreakError], str], type[errors.FirebreakError]] = {
    (errors.NotFoundError, ""): errors.GuestFileNotFoundError,
    (errors.PermissionDeniedError, ""): errors.GuestPermissionError,
    (errors.FailedPreconditionError, "is a directory"): errors.GuestIsADirectoryError,
    (errors.FailedPreconditionError, "not a directory"): errors.GuestNotADirectoryError,
}

# The SDK does not import google.rpc, so it reads those messages by their fields' numbers.
_STATUS_DETAILS, _ERROR_INFO_REASON = 3, 1


def from_code(code: int, message: str, method: str) -> errors.FirebreakError:
    return _BY_CODE.get(code, errors.FirebreakError)(message, method)


def from_name(name: str, message: str, method: str) -> errors.FirebreakError:
    """Takes a code as the CLI's JSON spells it."""
    return from_code(StatusCode.__members__.get(name.upper(), StatusCode.UNKNOWN).value[0], message, method)


def from_rpc(failure: RpcError, path: str) -> errors.FirebreakError:
    call: Any = failure
    service, _, method = path.rpartition("/")
    message: str = call.details() or call.code().name
    if _details(call, "RetryInfo"):
        return errors.RateLimitedError(message, method)
    if any(_field(info, _ERROR_INFO_REASON) == [b"PAUSED"] for info in _details(call, "ErrorInfo")):
        return errors.PausedError(message, method)
    error = from_code(call.code().value[0], message, method)
    if service.endswith(".FileService") and message.startswith(GUEST):
        for (general, ending), particular in _BY_ENDING.items():
            if isinstance(error, general) and message.endswith(ending):
                return particular(message, method)
    return error


def _details(call: Any, kind: str) -> list[bytes]:
    """Returns the details of the call's google.rpc.Status that are of one kind, still encoded."""
    for key, value in call.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            details = map(any_pb2.Any.FromString, _field(value, _STATUS_DETAILS))
            return [detail.value for detail in details if detail.type_url.endswith(f"/google.rpc.{kind}")]
    return []


def _field(message: bytes, number: int) -> list[bytes]:
    fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
