import pytest

from tests.frontend.support import frontend_of


@pytest.fixture(scope="session")
def harmony_frontend(harmony_model):
    return frontend_of(harmony_model)


@pytest.fixture(scope="module")
def o200k_frontend(o200k_model):
    return frontend_of(o200k_model)
