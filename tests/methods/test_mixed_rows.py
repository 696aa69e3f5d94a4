"""Bundled rows among the user's, and Fisher weights for rows that get no backward pass."""

import pytest
import torch

import nvfp4kit
from nvfp4kit.calibration.fisher import extended, weighed_rows
from nvfp4kit.checkpoint.shards import CPU
from nvfp4kit.conversion.calibration_text import read_calibration_text
from nvfp4kit.conversion.plan import make_plan
from nvfp4kit.data.text import read_text
from nvfp4kit.distributed import SINGLE_PROCESS
from nvfp4kit.models.views import open_dense
from nvfp4kit.recipe.schema import read_recipe


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A long text of digits, which the bundled one hardly has."""
    path = tmp_path_factory.mktemp("texts") / "digits.txt"
    path.write_text("".join(str(7**n) for n in range(400)), encoding="utf-8")
    return str(path)


def text_of(folder, recipe, **keys):
    plan = make_plan(open_dense(folder), read_recipe(recipe).changed(**keys))
    return read_calibration_text(plan, SINGLE_PROCESS)


@pytest.mark.parametrize("recipe", ["calibrated", "w4a4", "best", "best-w4a4"])
@pytest.mark.parametrize("count", [1, 7, 8, 29])
def test_each_eighth_row_is_bundled_and_the_count_stays(short, narrow, recipe, count):
    keys = {"calibration": narrow, "calibration_rows": count}
    mixed, own = (text_of(short(), recipe, mix_bundled=x, **keys) for x in (True, False))
    assert mixed.rows.shape == own.rows.shape and own.name == "digits.txt"
    is_own = torch.arange(count) % 8 != 7
    assert torch.equal(mixed.rows[is_own], own.rows[: int(is_own.sum())])
    assert not (mixed.rows[~is_own, None] == own.rows).all(-1).any()
    assert ("bundled" in mixed.name) == (count >= 8)


@pytest.mark.parametrize("recipe", ["calibrated", "w4a4"])
def test_after_64_rows_each_third_is_bundled(short, narrow, recipe):
    keys = {"calibration": narrow, "calibration_rows": 100}
    mixed, own = (text_of(short(), recipe, mix_bundled=x, **keys).rows for x in (True, False))
    places = [n for n, row in enumerate(mixed, 1) if not (row == own).all(-1).any()]
    assert places == [*range(8, 65, 8), *range(66, 101, 3)]
    assert len(mixed.unique(dim=0)) == 100


def test_mixing_lowers_the_kl_on_text_of_another_kind(short, narrow, tmp_path):
    def kl(mix):
        recipe = read_recipe("calibrated").changed(mix_bundled=mix, calibration_rows=32)
        options = {"calibration": narrow, "evaluate": False, "overwrite": True, "device": "cpu"}
        nvfp4kit.quantize(short(), tmp_path / "out", recipe=recipe, **options)
        return nvfp4kit.evaluate(tmp_path / "out", short(), data=prose, windows=32, device="cpu").kl

    (prose := tmp_path / "prose.txt").write_text(read_text(None).content, encoding="utf-8")
    assert kl(True) < 0.95 * kl(False)


def test_a_cpu_weighs_a_quarter_of_many_rows_and_all_of_few():
    assert [weighed_rows(n, CPU) for n in (3, 16, 40, 256)] == [3, 16, 16, 64]
    assert weighed_rows(256, torch.device("cuda")) == 256


def test_unweighed_tokens_take_after_their_id_and_position_0_after_its_own():
    rows = torch.randint(2, (40, 50)) * 1000
    rows[-1, -1] = 7  # which no weighed row has
    true = 1 + rows / 500.0
    true[:, 0] = 90
    found = extended({"tokens/a": true[:10], "inputs/a": true[0]}, rows)
    true[-1, -1] = true[:10, 1:].mean()
    torch.testing.assert_close(found["tokens/a"], true, atol=0.02, rtol=0)
    assert torch.equal(found["inputs/a"], true[0])
