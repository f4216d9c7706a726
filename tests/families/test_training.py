"""A drafter can be trained for every family, and its folder drafts for it."""

from functools import partial

import pytest

from tests.support.suite import cases
from tests.support.training import run


@pytest.mark.parametrize("make", cases(lambda models: {"Q8_0": partial(models.tiny, gguf=True, quant="Q8_0")}))
def test_a_trained_folder_drafts_and_changes_no_reply(make, tmp_path, device):
    outcome = run(make(tmp_path / "target"), tmp_path / "out", 10, device, parallel=1, context=14)
    assert outcome.history.steps > 0
    assert next(row for row in outcome.rows if row["mode"] == "full chains")["rows_a_stream"] > 2
