import pytest

from lanewise.core.kernels.devices import ops_for
from lanewise.core.lanes.window import Window
from lanewise.core.memory.plan import limits_for
from lanewise.core.memory.pool import StatePool
from tests.support.models import random_tokens
from tests.support.networks import Pair, Stage, assert_close


def test_a_sliding_layers_memory_does_not_grow_with_the_context(tiny, ops):
    model = Pair(tiny, ops).target

    def layer_bytes(context):
        pools = StatePool(model.state, limits_for([ops], 2, context, 8), ops).layer_pools
        return [pools[block.cache, index].data.nbytes for index, block in enumerate(model.blocks)]

    (short_full, *short_sliding), (long_full, *long_sliding) = layer_bytes(64), layer_bytes(4096)
    assert long_sliding == short_sliding
    assert long_full > short_full


@pytest.mark.gpu
@pytest.mark.interpreter
def test_the_gpus_kernels_agree_with_the_cpus_past_the_window(tiny, ops):
    def logits_on(ops):
        model, tokens = Pair(tiny, ops).target, random_tokens(28)
        stage = Stage(ops, model.state)
        allocation = stage.allocation()
        for chunk in (tokens[:22], tokens[22:]):
            layout = stage.lay_out(Window(allocation, chunk))
            x = model.embed(layout)
            for index in range(len(model.blocks)):
                x = model.layer(index, x, layout, stage.pools)
            stage.commit()
        return model.head(x)[: len(chunk)]

    assert_close(ops, logits_on(ops), logits_on(ops_for("cpu")))
