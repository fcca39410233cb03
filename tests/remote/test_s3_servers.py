"""Servers with quirks, and variables as people save them, against a mock on loopback."""

import os

import pytest

from sessionstore import RemoteError, Store
from tests.remote.conftest import sync, texts
from tests.support.commands import run
from tests.support.s3_mock import SECRET, URL, s3_mock
from tests.support.state import ids, load, said, save


@pytest.fixture
def server(monkeypatch):
    with s3_mock(monkeypatch) as running:
        yield running


@pytest.mark.parametrize(
    ("quirk", "value"),
    [("if_none_match", "refused"), ("has_bulk_delete", False), ("region", "garage")],
)
def test_a_server_with_a_quirk_connects_syncs_deletes_and_prunes(server, monkeypatch, tmp_path, quirk, value):
    setattr(server, quirk, value)
    monkeypatch.setenv("AWS_REGION", "garage")
    with Store(tmp_path / "a") as a, Store(tmp_path / "b") as b:
        assert [store.remote.connect(URL, tmp_path / "key") for store in (a, b)] == [True, False]
        assert server.names() == ["sessionstore"]
        save(a, ids(50), "kept", messages=said("one"))
        save(a, ids(50, 1000), "doomed", messages=said("two"))
        sync(a, b)
        assert load(b, ids(50)).length == 50
        b.delete("doomed")
        sync(b, a)
        assert texts(a) == texts(b) == {("default", "kept"): ["one"]}
        assert a.remote.prune(max_bytes=0).tokens == 50
    kinds = [name.partition("/")[0] for name in server.names()]
    assert [kind for kind in kinds if kind != "log"] == ["deletes", "sessionstore", "transcripts"]


@pytest.mark.parametrize("redirects", [False, True])
def test_a_wrong_region_names_its_variable(server, store, monkeypatch, tmp_path, redirects):
    server.region, server.redirects = "eu-west-1", redirects
    with pytest.raises(RemoteError, match="set AWS_REGION"):
        store.remote.connect(URL, tmp_path / "key")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert store.remote.connect(URL, tmp_path / "key")


@pytest.mark.parametrize("saved", ["{}\r", "  {} ", '"{}"\r'])
@pytest.mark.parametrize("token", ["", "a-token"])
def test_untidy_values_work_as_tidy_ones(server, store, monkeypatch, tmp_path, capfd, saved, token):
    server.region = "garage"
    values = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")} | {
        "AWS_ENDPOINT": server.endpoint.upper() + "/",
        "AWS_ENDPOINT_URL": server.endpoint.upper(),
        "AWS_ENDPOINT_URL_S3": "",
        "AWS_REGION": "",
        "AWS_DEFAULT_REGION": "garage",
        "AWS_SESSION_TOKEN": token,
        "AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "",
        "AWS_UNSIGNED_PAYLOAD": "True",
        "AWS_REQUEST_PAYER": "requester",
        "AWS_CHECKSUM_ALGORITHM": "SHA256",
        "AWS_SERVER_SIDE_ENCRYPTION": "aws:kms",
        "AWS_SSE_KMS_KEY_ID": "a-key",
        "AWS_SSE_BUCKET_KEY_ENABLED": "1",
        "AWS_DISABLE_TAGGING": "no",
        "AWS_ALLOW_HTTP": "true",
        "AWS_CONDITIONAL_PUT": "disabled",
    }
    for name, value in values.items():
        monkeypatch.setenv(name, saved.format(value))
    assert store.remote.connect(URL, tmp_path / "key")
    assert server.names() == ["sessionstore"] and server.tokens == {token or None}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT", "127.0.0.1:{port}"),
        ("AWS_ACCESS_KEY_ID", "bo\rard"),
        ("AWS_ACCESS_KEY_ID", "stranger"),
        ("AWS_SECRET_ACCESS_KEY", f"{SECRET}2"),
    ],
)
def test_a_bad_value_gets_one_line_and_leaves_nothing(server, tmp_path, name, value):
    arguments = ("remote", "connect", URL, "--key-file", tmp_path / "key", "--store", tmp_path / "new/store")
    (line,) = run(*arguments, status=1, **{name: value.format(port=server.server_port)}).stderr.splitlines()
    assert line.startswith("error: ") and name in line and SECRET not in line
    assert os.listdir(tmp_path) == server.names() == []
