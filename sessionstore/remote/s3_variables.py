"""Read the `AWS_` variables into obstore's settings.

obstore reads them too, unchecked, and panics on some values. A setting that it is given overrides a variable but
cannot unset one, so each variable that it would use is either overridden here or refused. No message quotes a value.
"""

import ipaddress
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from sessionstore.errors import RemoteError


class Keys(NamedTuple):
    access_key_id: str
    secret_access_key: str
    token: str | None


class S3Settings(NamedTuple):
    config: dict[str, str]
    keys: Keys | None
    """Without them, `config` has all that it takes to get a role's keys."""


class _Form(NamedTuple):
    fits: Callable[[str], object]
    description: str


def _is_url(text: str) -> bool:
    if not re.fullmatch(r"(?ai)https?://([\w.-]{1,253}|\[[0-9a-f:.]+\])(:\d+)?(/[\w.~=+/-]{0,1000})?", text):
        return False
    try:
        parts = urlsplit(text)
        host = (parts.hostname or "").encode("idna").decode("idna")
        if re.search(r"(^|\.)(\d+|0x[0-9a-f]*)\.?$|:", host):  # A host that ends in a number is an address.
            ipaddress.ip_address(host)
        return parts.port != 0
    except ValueError:
        return False


_URL = _Form(_is_url, "http://HOST:PORT or https://HOST")
_WORD = _Form(re.compile(r"[!-~]+").fullmatch, "one word of ASCII characters")
_LINE = _Form(str.isprintable, "one line of printable characters")
_REGION = _Form(re.compile(r"(?a)(?!xn--)[\w-]{1,63}").fullmatch, "a region's name, such as eu-west-1")
_SWITCH = _Form(re.compile(r"(?ai)true|false|yes|no|on|off|[yn01]").fullmatch, "true or false")

# obstore knows each of these settings by its variable's name.
_SWITCHES = (
    "AWS_DISABLE_TAGGING",
    "AWS_REQUEST_PAYER",
    "AWS_S3_EXPRESS",
    "AWS_SKIP_SIGNATURE",
    "AWS_SSE_BUCKET_KEY_ENABLED",
    "AWS_UNSIGNED_PAYLOAD",
    "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
)
_OPTIONS = dict.fromkeys(_SWITCHES, _SWITCH) | {
    "AWS_CHECKSUM_ALGORITHM": _Form(re.compile(r"(?ai)sha256|crc64nvme").fullmatch, "SHA256 or CRC64NVME"),
    "AWS_REQUEST_PAYER": _Form(
        lambda text: text.lower() == "requester" or _SWITCH.fits(text), "true or false"
    ),
    "AWS_SERVER_SIDE_ENCRYPTION": _Form(
        re.compile(r"AES256|aws:kms(:dsse)?|sse-c").fullmatch, "AES256, aws:kms, aws:kms:dsse or sse-c"
    ),
    "AWS_SSE_CUSTOMER_KEY_BASE64": _Form(re.compile(r"[A-Za-z0-9+/]{43}=").fullmatch, "32 bytes in base64"),
    "AWS_SSE_KMS_KEY_ID": _WORD,
}
_ROLE_OPTIONS = {
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": _LINE,
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": _URL,
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": _Form(
        re.compile(r"/[!-~]*").fullmatch, "a path that starts with /"
    ),
    "AWS_ENDPOINT_URL_STS": _URL,
    "AWS_ROLE_ARN": _WORD,
    "AWS_ROLE_SESSION_NAME": _WORD,
    "AWS_WEB_IDENTITY_TOKEN_FILE": _LINE,
}
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_ROLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)


def read(environment: Mapping[str, str]) -> S3Settings:
    given = {name.upper(): _tidied(value) for name, value in environment.items() if name.startswith("AWS_")}
    given |= {name: "false" for name in _SWITCHES if given.get(name) == ""}
    keys = _keys(given)
    forms = _OPTIONS if keys else _OPTIONS | _ROLE_OPTIONS
    config = {name.lower(): _checked(given, name, form) for name, form in forms.items() if name in given}
    if given.get("AWS_SERVER_SIDE_ENCRYPTION") == "sse-c":
        _checked(given, "AWS_SSE_CUSTOMER_KEY_BASE64", _WORD)
    config["region"] = (
        _optional(given, _REGION, "AWS_REGION")
        or _optional(given, _REGION, "AWS_DEFAULT_REGION")
        or "us-east-1"
    )
    if endpoint := _endpoint(given):
        config["aws_endpoint_url_s3"] = endpoint  # It outranks the other names.
    return S3Settings(config, keys)


def _tidied(value: str) -> str:
    """Some programs pass on an env file's line ends, spaces and quotes."""
    value = value.strip()
    return value[1:-1].strip() if re.fullmatch(r"""(['"]).*\1""", value) else value


def _checked(given: Mapping[str, str], name: str, form: _Form) -> str:
    if not (value := given.get(name)):
        raise RemoteError(
            f"{name} is empty; give it a value, or unset it" if name in given else f"set {name}"
        )
    if not form.fits(value):
        raise RemoteError(f"{name} must be {form.description}")
    return value


def _optional(given: Mapping[str, str], form: _Form, *aliases: str) -> str | None:
    values = {_checked(given, name, form) for name in aliases if given.get(name)}
    if len(values) > 1:
        raise RemoteError(f"{' and '.join(aliases)} differ; unset one of them")
    return next(iter(values), None)


def _endpoint(given: Mapping[str, str]) -> str | None:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_ENDPOINT_URL")
    urls = {name: given[name].rstrip("/") for name in names if name in given}
    if endpoint := _optional(urls, _URL, names[0]) or _optional(urls, _URL, *names[1:]):
        return endpoint
    # An empty one may come from a slip in a script, which must not send the requests to Amazon.
    return next((_checked(given, name, _URL) for name in urls), None)


def _keys(given: Mapping[str, str]) -> Keys | None:
    """None for a role. With less than all of a role's variables, obstore would ask the cloud's metadata address."""
    sources = (
        [_KEYS] if any(map(given.get, _KEYS)) else [role for role in _ROLES if any(map(given.get, role))]
    )
    if not sources:
        raise RemoteError(f"it needs credentials; set {' and '.join(_KEYS)}")
    for names in sources:
        if missing := [name for name in names if not given.get(name)]:
            (present,) = set(names) - set(missing)
            raise RemoteError(f"it needs credentials; {present} is set, so set {missing[0]} too")
    if sources == [_KEYS]:
        token = _optional(given, _WORD, "AWS_SESSION_TOKEN", "AWS_TOKEN")
        return Keys(_checked(given, _KEYS[0], _WORD), _checked(given, _KEYS[1], _LINE), token)
    for name in _KEYS:
        if name in given:
            raise RemoteError(f"{name} is empty, and hides the role's credentials; unset it")
    return None
