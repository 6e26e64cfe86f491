import os

import pytest

from firebreak import errors, v1


def test_every_call_of_the_api_has_a_method_that_reaches_it(connect):
    """The list is from the server's own descriptors. With an unknown token, nothing is done."""
    api = connect(token="unknown").api
    names = {name.replace("_", ""): name for name in dir(getattr(api, "_target", api))}
    calls = os.environ["LAB_CALLS"].split()
    assert len(calls) > 100
    for call in calls:
        method, _, streams = call.partition(":")
        arguments = [[getattr(v1, method + "Request")()]] if "in" in streams else []
        with pytest.raises(errors.AuthenticationError) as raised:
            reply = getattr(api, names[method.lower()])(*arguments)
            list(reply if "out" in streams else ())
        assert raised.value.method == method


def test_errors_say_their_cause(connect, fb, engagement, terms):
    with pytest.raises(errors.NotFoundError):
        fb.sandboxes.get("sb-none")
    with pytest.raises(errors.AlreadyExistsError):
        fb.engagements.create(terms(name=engagement.name))
    with pytest.raises(errors.InvalidArgumentError, match="colour"):
        fb.engagements.create(terms(colour="red"))
    with pytest.raises(errors.PermissionDeniedError):
        connect(token=engagement.agent_token()).api.close_engagement(name=engagement.name)
    with pytest.raises(errors.DeadlineExceededError):
        fb.api.with_options(timeout_seconds=0.2).read_messages(engagement=engagement.name, topic="no", wait_seconds=200)
    with fb.engagements.create(terms()) as other:
        other.pause("a drill")
        with pytest.raises(errors.FailedPreconditionError):
            fb.sandboxes.create(other.name)
        other.resume("it is over")
        assert other.refresh().state == v1.EngagementState.ENGAGEMENT_STATE_RUNNING
        other.kill()
    assert other.info.state == v1.EngagementState.ENGAGEMENT_STATE_CLOSED


def test_a_rate_is_waited_for_and_pages_are_joined(connect, fb, terms):
    name = terms()["name"]
    fb.api.create_tenant(name=name)
    platform = connect(tenant=name).api
    token = platform.create_token(role=v1.Role.ROLE_ADMIN).secret
    for secret in "abc":
        platform.set_secret(name=secret, value=b"value")
    tenant = v1.Tenant(name=name, quota=v1.Quota(calls_per_second=1))
    platform.update_tenant(tenant=tenant, update_mask={"paths": ["quota"]})
    api = connect(token=token).api
    with pytest.raises(errors.RateLimitedError):
        for _ in range(1000):
            api.with_options(patience_seconds=0).get_tenant()
    assert [secret.name for secret in api.list_secrets_all(page_size=1)] == ["a", "b", "c"]


def test_an_engagement_file_brings_the_files_that_it_names(fb, terms, target, tmp_path, monkeypatch):
    file = tmp_path / "e.yaml"
    (tmp_path / "scope.txt").write_text(target + "\n")
    file.write_text("name: a\nexpires: 1h\nscope: {file: scope.txt}\n")
    with fb.engagements.create(file, name=terms()["name"]) as engagement:
        assert engagement.info.scope.include == [target]

        # No host has this label, so no VM starts.
        (tmp_path / "compose.yaml").write_text("services: {web: {image: none, ports: ['${PORT}:${PORT}']}}\n")
        service = "{template: base, node_labels: {rack: none}}"
        file.write_text(f"name: a\nexpires: 1h\ncompose: {{file: compose.yaml, services: {{web: {service}}}}}\n")
        monkeypatch.setenv("PORT", "8123")
        assert fb.engagements.update(file, name=engagement.name).info.replicas[0].ports[0].number == 8123
        with pytest.raises(errors.DeadlineExceededError, match=r"web\.replica\.test"):
            engagement.replicas.wait(0)
        with pytest.raises(errors.AlreadyExistsError):
            fb.engagements.create(file, name=engagement.name)
        monkeypatch.setenv("FIREBREAK_CLI", str(tmp_path / "missing"))
        with pytest.raises(errors.ConfigurationError, match="needs Firebreak's CLI"):
            fb.engagements.create(file)
