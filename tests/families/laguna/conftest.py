import pytest

from tests.families.laguna.models import tiny_laguna


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A GGUF, in a folder that holds the same model as safetensors."""
    return tiny_laguna(tmp_path_factory.mktemp("laguna"), gguf=True)
