import pytest

from firebreak import ExecResult, errors, v1
from firebreak._requests import build, duration


def test_notices_are_bounded_and_plain():
    denials = [v1.Denial(destination=f"\x1b[2J{i}.test", reason="not in scope", count=2) for i in range(20)]
    command = v1.Command(denials=denials, denied_count=50, shed_count=1, denials_unknown=True, missing_output_size=7)
    notices = ExecResult(command, b"", b"").notices
    assert notices[0] == r"denied 2 attempts on \x1b[2J0.test: not in scope"
    assert notices[16] == "denied 18 more attempts"
    for line, said in zip(notices[17:], ["kept 1 probe", "7 bytes", "the proxy was down"], strict=True):
        assert said in line


def test_a_guests_text_in_an_error_is_plain():
    command = v1.Command(state=v1.CommandState.COMMAND_STATE_EXITED, exit_code=3, argv=["prog"])
    with pytest.raises(errors.CommandFailedError) as raised:
        ExecResult(command, b"", b"\x1b]0;title\x07").check()
    assert str(raised.value) == "prog ended with 3 (exited)\n\\x1b]0;title\\x07"


def test_a_bad_argument_is_named():
    for fields in {"kinds": "flow"}, {"after_id": -1}:
        with pytest.raises(errors.InvalidArgumentError, match=next(iter(fields))):
            build(v1.StreamEventsRequest, fields)
    with pytest.raises(errors.InvalidArgumentError, match="inf"):
        duration(float("inf"))
