from unittest import mock

import grpc
import pytest

from firebreak import _status, errors


def field(number, data):
    return bytes([number << 3 | 2, len(data)]) + data


def detail(kind, value=b""):
    return field(3, field(1, b"type.googleapis.com/google.rpc." + kind) + field(2, value))


def reason(name):
    return detail(b"ErrorInfo", field(1, name) + field(2, b"firebreak"))


@pytest.mark.parametrize(
    ("message", "details", "kind"),
    [
        ("in any words", reason(b"PAUSED"), errors.PausedError),
        ("in any words", reason(b"OTHER") + reason(b"PAUSED"), errors.PausedError),
        ("it is paused", reason(b"OTHER"), errors.FailedPreconditionError),
        ("in the sandbox: it is paused", b"", errors.FailedPreconditionError),
        ("too many calls", detail(b"RetryInfo"), errors.RateLimitedError),
    ],
)
def test_details_and_not_words_tell_a_pause_or_a_rate(message, details, kind):
    call = mock.Mock()
    call.code.return_value, call.details.return_value = grpc.StatusCode.FAILED_PRECONDITION, message
    call.trailing_metadata.return_value = [("grpc-status-details-bin", details)] if details else None
    error = _status.from_rpc(call, "/firebreak.v1.CommandService/WriteStdin")
    assert (type(error), error.message) == (kind, message)


def test_a_pause_is_a_failed_precondition():
    assert issubclass(errors.PausedError, errors.FailedPreconditionError)
