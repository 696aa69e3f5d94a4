import pytest
import torch

from nvfp4kit import Recipe
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.structure import find_structure
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.methods.smoothing import smoothable, smoothing_changes
from nvfp4kit.models.head import head_input
from nvfp4kit.models.views import open_dense


def offloaded(folder):
    source = open_dense(folder)
    return OffloadedModel(source, make_plan(source, Recipe()).groups, CPU)


@pytest.mark.parametrize(
    ("family", "producers", "writers"),
    [
        ("llama", {"input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"}, 4),
        # Its blocks' outputs are normalized before they are added.
        ("gemma2", {"input_layernorm", "v_proj", "pre_feedforward_layernorm", "up_proj"}, 0),
        ("gpt2", {"ln_1", "c_attn", "ln_2"}, 4),
        ("phi3", {"input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"}, 4),
        # The router reads the second norm too.
        ("mixtral", {"input_layernorm", "v_proj"}, 2),
        # The indexer reads two more norms, and passes no gradient.
        ("deepseek_v32", {"kv_a_layernorm", "post_attention_layernorm", "up_proj"}, 3),
        ("olmo2", {"v_proj", "up_proj"}, 0),
        ("opt", {"self_attn_layer_norm", "v_proj", "final_layer_norm", "fc1"}, 4),
    ],
)
def test_the_wiring_is_found_and_smoothing_along_it_changes_nothing(
    family, producers, writers, short
):
    model, ids = offloaded(short(family)), torch.randint(256, (2, 32))
    structure = find_structure(model)
    assert {feed.producer.module.rsplit(".", 1)[1] for feed in structure.feeds} == producers
    assert len(structure.writers) == writers
    feeds = smoothable(model, structure.feeds)
    scales = [torch.randn(feed.heads * feed.width).exp() for feed in feeds]
    assert feeds == structure.feeds
    with model.running(model.source_linear):
        before = head_input(model.model, ids)
        assert model.rescale(smoothing_changes(model, feeds, scales)) or family == "olmo2"
        torch.testing.assert_close(head_input(model.model, ids), before, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "cohere", "llama"])
def test_the_head_gives_the_models_own_logits(family, short):
    model, ids = offloaded(short(family)), torch.randint(256, (2, 8))
    with model.running(model.source_linear):
        wanted = model.model(ids).logits
        torch.testing.assert_close(model.head.logits(head_input(model.model, ids)), wanted)
