import pytest

from tests.families.deepseek4.models import tiny_deepseek4


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_deepseek4(tmp_path_factory.mktemp("deepseek4"))
