"""Each test runs on a folder and on S3."""

import contextlib
import os
import shutil

import pytest

from sessionstore import Store
from tests.support.remotes import BUCKET, Objects, Relay, seaweed


@pytest.fixture(scope="session")
def s3_variables(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not on the PATH")
    with seaweed(tmp_path_factory.mktemp("seaweed")) as variables:
        yield variables


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.thorough)])
def remote(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return Objects((tmp_path / "remote").as_uri())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in request.getfixturevalue("s3_variables").items():
        monkeypatch.setenv(name, value)
    return Objects(f"s3://{BUCKET}/{os.urandom(8).hex()}")


only_s3 = pytest.mark.parametrize("remote", [pytest.param("s3", marks=pytest.mark.thorough)], indirect=True)
only_folder = pytest.mark.parametrize("remote", ["folder"], indirect=True)


@pytest.fixture
def relay(remote, monkeypatch):
    with contextlib.closing(Relay(os.environ["AWS_ENDPOINT"])) as between:
        monkeypatch.setenv("AWS_ENDPOINT", between.url)
        yield between


@pytest.fixture
def board(remote, tmp_path):
    """Opens the store of that name, and connects it if it is new."""
    with contextlib.ExitStack() as stack:

        def opened(name):
            store = stack.enter_context(Store(tmp_path / name))
            if not store.remote.status():
                store.remote.connect(remote.url, tmp_path / "key")
                store.remote.sync()
            return store

        yield opened


def sync(*stores):
    """Until all have heard from all."""
    for store in (*stores, *stores[:-1]):
        store.remote.sync()


def texts(store):
    return {
        (each.user, each.name): [
            message["content"] for message in store.session(each.name, user=each.user).messages
        ]
        for each in store.sessions()
    }
