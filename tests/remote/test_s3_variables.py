"""Only the function that reads the variables. No client is built here, since one might ask a metadata address."""

import itertools

import pytest

from sessionstore import RemoteError
from sessionstore.remote.s3_client import read_variables

KEYS = {"AWS_ACCESS_KEY_ID": "board", "AWS_SECRET_ACCESS_KEY": "hunter2"}
WEB = {"AWS_WEB_IDENTITY_TOKEN_FILE": "/run/token", "AWS_ROLE_ARN": "arn:aws:iam::1:role/board"}
POD = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://127.0.0.1/v1",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "/t",
}
TASK = {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2/credentials"}


@pytest.mark.parametrize("whole", [KEYS, WEB, POD])
def test_half_given_credentials_name_the_other_half(whole):
    for present, missing in itertools.permutations(whole):
        for blank in ({}, {missing: ""}, {missing: " \r"}):
            with pytest.raises(RemoteError, match=f"{present} is set, so set {missing} too"):
                read_variables({present: whole[present]} | blank)


@pytest.mark.parametrize("given", [{}, dict.fromkeys(KEYS | WEB | POD | TASK, "\r"), {"AWS_PROFILE": "home"}])
def test_no_credentials_are_refused(given):
    with pytest.raises(RemoteError, match="set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"):
        read_variables(given)


@pytest.mark.parametrize("role", [WEB, POD, TASK])
def test_a_whole_role_is_passed_on_tidied(role):
    settings = read_variables({name: f"{value}\r" for name, value in role.items()})
    assert settings == ({name.lower(): value for name, value in role.items()} | {"region": "us-east-1"}, None)
    with pytest.raises(RemoteError, match="AWS_ACCESS_KEY_ID is empty"):
        read_variables(role | {"AWS_ACCESS_KEY_ID": ""})


def test_keys_outrank_a_role():
    assert read_variables(KEYS | {"AWS_ROLE_ARN": "arn"}) == (
        {"region": "us-east-1"},
        ("board", "hunter2", None),
    )


def test_the_more_specific_name_wins():
    regions = {"AWS_REGION": "near", "AWS_DEFAULT_REGION": "far"}
    endpoints = {"AWS_ENDPOINT_URL_S3": "http://[::1]:9/s3/", "AWS_ENDPOINT_URL": "http://127.0.0.1"}
    assert read_variables(KEYS | regions | endpoints).config == {
        "region": "near",
        "aws_endpoint_url_s3": "http://[::1]:9/s3",
    }


@pytest.mark.parametrize("names", [("AWS_ENDPOINT", "AWS_ENDPOINT_URL"), ("AWS_SESSION_TOKEN", "AWS_TOKEN")])
def test_aliases_that_differ_are_refused(names):
    with pytest.raises(RemoteError, match=f"{names[0]} and {names[1]} differ"):
        read_variables(KEYS | {names[0]: "http://127.0.0.1:1", names[1]: "http://127.0.0.1:2"})


BAD_URLS = [
    "",
    "nas:9000",
    "s3://nas",
    "http://",
    "http://a b",
    "http://nas:99999",
    "http://nas:port",
    "http://nas?a",
]
BAD_URLS += ["http://id:hunter2@nas", "http://192.168.1.300", "http://[::g]", "http://a..b", "http://xn--a"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("AWS_ENDPOINT", url) for url in BAD_URLS),
        ("AWS_ENDPOINT_URL", "nas"),
        ("AWS_ENDPOINT_URL_S3", "nas"),
        ("AWS_ACCESS_KEY_ID", "bóard"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2\nmore"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2\udcff"),
        ("AWS_SESSION_TOKEN", "hunter2\nmore"),
        ("AWS_REGION", "EU (Ireland)"),
        ("AWS_DEFAULT_REGION", "eu/west"),
        ("AWS_S3_EXPRESS", "maybe"),
        ("AWS_CHECKSUM_ALGORITHM", "md5"),
        ("AWS_SERVER_SIDE_ENCRYPTION", ""),
        ("AWS_SSE_CUSTOMER_KEY_BASE64", "hunter2"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(name, value):
    with pytest.raises(RemoteError, match=f"^{name} ") as refusal:
        read_variables(KEYS | {name: value})
    assert "hunter2" not in str(refusal.value)
