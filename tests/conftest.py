import contextlib
import functools
import shutil
import sys

import pytest
from hypothesis import HealthCheck, settings

from sessionstore import Store
from sessionstore.runtime import caches
from tests.support import commands, forking

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, pytestconfig):
    """No test touches the user's own store or cache. Kernels are named after their source, so runs share them."""
    cache = tmp_path_factory.mktemp("cache")
    (cache / caches.KERNELS).symlink_to(pytestconfig.cache.mkdir(caches.KERNELS))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each command would compile the package anew.
        patch.setenv("SESSIONSTORE_DIR", str(tmp_path_factory.mktemp("default") / "store"))
        patch.setenv("SESSIONSTORE_CACHE", str(cache))
        yield


@pytest.fixture(scope="session", autouse=True)
def cheap_processes(private_folders):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        # These threads spin while they wait for each other, which is slow when other tests hold the cores.
        patch.setenv("LLAMA_ARG_THREADS", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        if sys.platform == "linux":  # macOS's own libraries do not survive a fork.
            parent = functools.cache(lambda: stack.enter_context(contextlib.closing(forking.Parent())))
            patch.setattr(commands, "parent", parent)
        yield


@pytest.fixture(scope="session")
def cached_kernels(private_folders):
    """So that no process of a test compiles them again."""
    from sessionstore.engine.kernels import best_kernels

    best_kernels(1, write_cache=True)


@pytest.fixture
def own_cache(tmp_path, monkeypatch, cached_kernels):
    """A cache folder that holds only the kernels, which take most of a minute to compile."""
    shutil.copytree(caches.folder() / caches.KERNELS, tmp_path / "cache" / caches.KERNELS)
    monkeypatch.setenv("SESSIONSTORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def tiny(tmp_path, cached_kernels):
    """The folder of a tiny model that can chat."""
    from tests.support.models import tiny_copy

    return tiny_copy("qwen3", tmp_path / "tiny", max_position_embeddings=4096, rope_scaling=None)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as opened:
        yield opened


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test fails the run")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
