import numpy as np
import pytest

from canter.errors import ModelError, RequestError
from canter.graph import ops
from canter.models import open_model, trace
from canter.quant import FORMATS, Weight
from canter.runtime import Plan
from tests.kernels.running import given, run
from tests.tiny import CONTEXT, MODELS


@pytest.fixture(scope="module")
def llama():
    return trace(open_model(MODELS["llama"]), CONTEXT)


def kinds(stages):
    return ["+".join(type(each.op).__name__ for each in stage.producers) for stage in stages]


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_llama_layer_is_seven_stages(llama, quantize):
    """Q, K and V are one product, gate and up share a stage, and no activation or residual has its own."""
    layer = ["Normalize", "Linear", "Attention", "Linear", "Normalize", "Linear+Linear", "Linear"]
    assert kinds(Plan.of(llama, quantize).stages)[:8] == ["Embed", *layer]


def test_only_wanted_rows_go_on_after_the_last_attention(llama):
    stages = Plan.of(llama).stages
    last = max(index for index, kind in enumerate(kinds(stages)) if kind == "Attention")
    assert [stage.narrow for stage in stages] == [index > last for index in range(len(stages))]


def test_four_bit_weights_keep_eight_in_the_embedding_and_the_output(llama):
    plan = Plan.of(llama, "q4_0")
    ends = {plan.stages[0].producers[0].op.table, *plan.stages[-1].producers[0].op.weights}
    assert plan.formats == {weight: FORMATS["Q8_0" if weight in ends else "Q4_0"] for weight in plan.formats}
    blocks = {weight: weight.rows * weight.columns // 32 for weight in plan.formats}
    assert plan.footprint.weight_bytes == sum(count * (34 if each in ends else 18) for each, count in blocks.items())


def test_an_unknown_quantization_is_refused_with_the_choices(llama):
    with pytest.raises(RequestError, match="q8_0, q4_0"):
        Plan.of(llama, "q3")


def test_data_that_is_shorter_than_its_shape_never_reaches_a_kernel():
    short = Weight("short", FORMATS["Q4_0"], (4, 64), lambda: np.zeros((4, 18), np.uint8))
    with pytest.raises(ModelError, match="tensor short"):
        run(ops.linear(given(np.ones((1, 64))), short), 1)
