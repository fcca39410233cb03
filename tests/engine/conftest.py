import pytest


@pytest.fixture(autouse=True)
def kernels(cached_kernels):
    pass
