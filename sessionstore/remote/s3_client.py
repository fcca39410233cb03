"""Objects on an S3 server, with only the requests that every server has, and settings from the `AWS_` variables.

obstore reads those too, unchecked, and panics on some values. A setting that it is given overrides a variable but
cannot unset one, so each variable that it would use is either overridden here or refused. No message quotes a value.
"""

import contextlib
import ipaddress
import os
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from sessionstore.errors import RemoteError
from sessionstore.remote.client import PIECE_BYTES, Progress, Refused, Times

# The last two are not used, but a bad value of their variables would stop obstore.
_FIXED = {"disable_bulk_delete": "true", "conditional_put": "etag", "copy_if_not_exists": "multipart"}
_ADVICE = {
    "AuthorizationHeaderMalformed|IllegalLocationConstraint|InvalidRegion|configured region": (
        "set AWS_REGION to the bucket's region"
    ),
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "ExpiredToken|InvalidToken": "check AWS_SESSION_TOKEN",
    "Zone suffix": "check AWS_S3_EXPRESS",
    "error sending request": "check the network and AWS_ENDPOINT",
}


class Keys(NamedTuple):
    access_key_id: str
    secret_access_key: str
    token: str | None


class S3Settings(NamedTuple):
    config: dict[str, str]
    keys: Keys | None
    """Without them, `config` has all that it takes to get a role's keys."""


class S3Client:
    def __init__(self, url: str, retry_seconds: float) -> None:
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        settings = read_variables(os.environ)
        config: Any = settings.config | _FIXED
        # Only a provider can say that there is no token, where AWS_SESSION_TOKEN is set but empty.
        provider: Any = (lambda: {**keys._asdict(), "expires_at": None}) if (keys := settings.keys) else None
        with _explained():
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                credential_provider=provider,
                # Objects are sealed, so plain HTTP shows no more than the server sees anyway.
                client_options={
                    "allow_http": True,
                    "connect_timeout": timedelta(seconds=5),
                    "timeout": timedelta(days=1),
                },
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=retry_seconds)},
            )

    async def get(self, name: str, most_bytes: int, progress: Progress) -> bytes | None:
        with _explained(), contextlib.suppress(FileNotFoundError):
            found, pieces = await self._store.get_async(name), []
            if found.meta["size"] > most_bytes:
                return b""
            async for piece in found.stream(PIECE_BYTES):
                pieces.append(piece)
                progress(len(piece))
            return b"".join(pieces)
        return None

    async def put(self, name: str, data: bytes) -> None:
        with _explained():
            await self._store.put_async(name, data, use_multipart=False)

    async def delete(self, name: str) -> None:
        with _explained(), contextlib.suppress(FileNotFoundError):
            await self._store.delete_async(name)

    async def listing(self, folder: str, progress: Progress) -> Times:
        found: Times = {}
        with _explained():
            async for page in self._store.list(folder, chunk_size=1000):
                found |= {each["path"]: each["last_modified"].timestamp() for each in page}
                progress(len(page))
        return found

    async def starting_with(self, prefix: str) -> Times:
        with _explained():
            found = await self._store.list_with_delimiter_async(prefix.rpartition("/")[0] or None)
        return {
            each["path"]: each["last_modified"].timestamp()
            for each in found["objects"]
            if each["path"].startswith(prefix)
        }

    async def sweep(self, before: float, progress: Progress) -> None:
        """An object is one request, so nothing is staged."""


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


def read_variables(environment: Mapping[str, str]) -> S3Settings:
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


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError) as error:
        text = str(error)
        # obstore's message is a page long. The server's own words, or else the system's, name the cause.
        found = re.findall(r"<Code>(\w+)</Code>\s*<Message>([^<]*)", text) or re.findall(
            r'(message): "([^"]*)', text
        )
        cause = ": ".join(found[-1]).removeprefix("message: ") if found else text.partition("\n")[0]
        advice = [words for sign, words in _ADVICE.items() if re.search(sign, text)]
        kind = Refused if re.search(r"status code: (4\d\d|501|507)", text) else RemoteError
        raise kind("; ".join([" ".join(cause.split())[:300].rstrip("."), *advice[:1]])) from None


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
