import pytest
import torch

from nvfp4kit import Recipe
from nvfp4kit.calibration.fisher import measure_importance
from nvfp4kit.calibration.model import OffloadedModel
from nvfp4kit.calibration.structure import find_structure
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.methods.smoothing import find_folds
from nvfp4kit.models.head import head_input
from nvfp4kit.models.views import open_dense


def hollow_of(folder):
    source = open_dense(folder)
    return OffloadedModel(source, make_plan(source, Recipe()).groups, CPU)


@pytest.mark.parametrize(
    ("family", "makers", "writers"),
    [
        ("llama", {"input_layernorm", "post_attention_layernorm", "up_proj"}, 4),
        # Its blocks' outputs are normalized before they are added.
        ("gemma2", {"input_layernorm", "pre_feedforward_layernorm", "up_proj"}, 0),
        ("gpt2", {"ln_1", "ln_2"}, 4),
        # The router reads the second norm too.
        ("mixtral", {"input_layernorm"}, 2),
        ("olmo2", {"up_proj"}, 0),
        ("opt", {"self_attn_layer_norm", "v_proj", "final_layer_norm", "fc1"}, 4),
    ],
)
def test_the_wiring_is_found_and_folding_along_it_changes_nothing(family, makers, writers, short):
    hollow, ids = hollow_of(short(family)), torch.randint(256, (2, 32))
    structure = find_structure(hollow)
    assert {feed.maker.module.rsplit(".", 1)[1] for feed in structure.feeds} == makers
    assert len(structure.writers) == writers
    importance = measure_importance(hollow, ids, 0, lambda _: None)
    with hollow.running(hollow.as_source):
        before = head_input(hollow.model, ids)
        assert (
            hollow.fold(find_folds(hollow, structure.feeds, importance, True)) or family == "olmo2"
        )
        torch.testing.assert_close(head_input(hollow.model, ids), before, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "cohere", "llama"])
def test_the_head_gives_the_models_own_logits(family, short):
    hollow, ids = hollow_of(short(family)), torch.randint(256, (2, 8))
    with hollow.running(hollow.as_source):
        wanted = hollow.model(ids).logits
        torch.testing.assert_close(hollow.head.logits(head_input(hollow.model, ids)), wanted)
