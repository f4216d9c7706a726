import pytest

from tests.families.ricursive.models import tiny_ricursive


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A GGUF, in a folder that holds the same model as safetensors."""
    return tiny_ricursive(tmp_path_factory.mktemp("ricursive"), gguf=True)
