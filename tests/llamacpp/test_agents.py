"""The server's tests of agents, unchanged, with llama.cpp as the back end."""

import pytest

from tests.server.test_agents import *  # noqa: F403


@pytest.fixture(scope="module")
def endless(model):
    return model


@pytest.fixture(scope="module", params=["without tools", "with tools"])
def flags(request, tools_template):
    """llama-server reads the calls that its template knows, and we read the others."""
    return ["--llama-args", tools_template] * (request.param == "with tools")
