"""The test files in this folder are the generic suite. Naming a family's folder runs that family's share of them.

A test is a family's if it has a parameter `family`, be it a `Family` or a name, or the mark `family(name)`.
"""

from pathlib import Path

import pytest

from lanewise.core.family import families

HERE = Path(__file__).resolve().parent
SHARES = pytest.StashKey[dict[Path, set[str]]]()  # generic files that run for some families only, and their names


def pytest_configure(config):
    config.addinivalue_line("markers", "family(name): part of this family's share of the generic suite")
    paths = [(config.invocation_params.dir / argument.partition("::")[0]).resolve() for argument in config.args]
    names = {path.name for path in paths if path.parent == HERE and path.is_dir()}
    unasked = [file for file in sorted(HERE.glob("test_*.py")) if not any(map(file.is_relative_to, paths))]
    config.stash[SHARES] = dict.fromkeys(unasked if names else (), names)
    config.args = [*config.args, *map(str, config.stash[SHARES])]


def pytest_collection_modifyitems(config, items):
    shares = config.stash[SHARES]

    def runs(item):
        return item.path not in shares or _family_name(item) in shares[item.path]

    config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
    items[:] = filter(runs, items)


@pytest.fixture(scope="module", params=families(), ids=lambda family: family.name)
def family(request):
    return request.param


def _family_name(item):
    if mark := item.get_closest_marker("family"):
        return mark.args[0]
    family = item.callspec.params.get("family") if hasattr(item, "callspec") else None
    return getattr(family, "name", family)
