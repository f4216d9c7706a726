import pytest
import torch

from lanewise.core.contract.guards import Guard
from lanewise.core.contract.verdicts import Breach

ALLOCATORS = {
    "empty": lambda like: torch.empty(3, 5),
    "empty_like": torch.empty_like,
    "new_empty": lambda like: like.new_empty(3, 5),
}


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
@pytest.mark.parametrize("beside", [-1, 15])
def test_a_new_tensor_is_poisoned_and_guarded_on_both_sides(allocate, beside):
    with (guard := Guard(0xFF, gap=0)):
        tensor = allocate(torch.zeros(3, 5))
    assert tensor.isnan().all()
    tensor.fill_(1)
    guard.check()
    tensor.as_strided((1,), (1,), tensor.storage_offset() + beside).fill_(1)
    with pytest.raises(Breach, match="guard bytes"):
        guard.check()
