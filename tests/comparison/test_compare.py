import shutil

import pytest
import torch

import nvfp4kit
from nvfp4kit import NVFP4KitError
from nvfp4kit.comparison.request import candidates, read_request
from nvfp4kit.comparison.result import Comparison
from nvfp4kit.data.text import read_text
from nvfp4kit.evaluation.tokens import differ
from nvfp4kit.recipe.files import built_in
from tiny_models import contents, convert, edit_tensors

HOSTILE = "<img src=x onerror=document.title='ran'> $\\frac$ | [a](b) {{7*7}}"


@pytest.fixture(scope="module")
def compared(short, tmp_path_factory):
    """Gives the folder, and a call that compares into it and tells which stages did work."""
    root = tmp_path_factory.mktemp("compare")
    other = convert(short(), root / HOSTILE, layout="modelopt")
    (root / "text.txt").write_text(
        "</td><script>document.title='ran'</script> `a` *b* |\n" * 4
        + read_text(None).content[:2000]
    )
    recipes = ["rtn", "fast", {"recipe": "calibrated", "calibration_rows": 16}]

    def run(**changes):
        started = set()
        options = {"recipes": recipes, "checkpoints": [other], "data": root / "text.txt"} | changes
        comparison = nvfp4kit.compare(
            short(),
            root / "out",
            progress=lambda s, done, n: 0 < done < n and started.add(s),
            **options,
        )
        return comparison, started

    return root / "out", run, run()


def test_entries_are_ranked_as_eval_scores_them(compared, short):
    out, _, (comparison, stages) = compared
    names = [entry.name for entry in comparison.entries]
    assert names == ["calibrated", "fast", HOSTILE, "rtn"]
    assert [stage for stage in stages if stage.endswith("Reference")] == ["rtn: Reference"]
    best, fast, *_ = comparison.entries
    assert HOSTILE in fast.within_noise_of and "rtn" not in best.within_noise_of
    assert nvfp4kit.evaluate(
        out / "fast", short(), data=out.parent / "text.txt"
    ).kl == pytest.approx(fast.scores.kl)
    assert fast.changed_tokens[0].kl == fast.scores.kl_max >= fast.scores.kl_first_token
    assert f"| {fast.scores.kl_first_token:.3f} |" in (out / "report.md").read_text("utf-8")
    text = (out.parent / "text.txt").read_text()
    assert all((x.context + x.token).strip("\ufffd") in text for x in fast.changed_tokens)


def test_a_second_run_does_only_what_changed(compared):
    out, run, (first, _) = compared
    assert {stage.rpartition(": ")[2] for stage in run(windows=3)[1]} <= {
        "Scoring",
        "Scoring layers",
    }
    run()
    stages = run(recipes=["rtn", {"name": "fast", "skip": "o_proj"}])[1]
    assert {stage.partition(":")[0] for stage in stages} == {"fast"}
    run()
    again, stages = run()
    assert not stages and [x.scores.kl for x in again.entries] == [
        x.scores.kl for x in first.entries
    ]
    assert Comparison.model_validate_json((out / "report.json").read_text("utf-8")) == again


def test_reports_hold_no_local_path_and_markdown_keeps_names_as_text(compared):
    out = compared[0]
    assert not any(
        str(out.parent) in (out / f"report.{x}").read_text("utf-8") for x in ("json", "md", "html")
    )
    rendered = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    page = rendered.render((out / "report.md").read_text("utf-8"))
    assert "<img" not in page and "<a " not in page and "<script" not in page
    assert ". &lt;img src=x onerror=document.title='ran'&gt; $\\frac$ | [a](b) {{7*7}}</td>" in page


@pytest.mark.parametrize("width", [360, 1400])
def test_the_page_in_a_browser(width, compared):
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with (
        api.sync_playwright() as driver,
        driver.chromium.launch(executable_path=chromium) as browser,
    ):
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (compared[0] / "report.html").as_uri())
        page.locator("summary").last.click()
        assert page.title().startswith("NVFP4 recipes") and requests == [address]
        assert HOSTILE in page.locator("table").first.inner_text()
        assert page.locator("details").last.locator("table").first.is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        drawn = page.evaluate("[...document.images].map(x => x.naturalWidth > 0 && x.width)")
        assert len(drawn) == 3 and all(300 < size <= width for size in drawn)


def test_an_evaluation_recipe_states_it_all_from_its_own_folder(source, tmp_path):
    (tmp_path / "text.txt").write_text("Some text to score. " * 9)
    (tmp_path / "mine.yaml").write_text("method: rtn")
    (tmp_path / "all.yaml").write_text(
        "Model: source\ndata: text.txt\nwindow: 32\n"
        "recipes: [mine.yaml, FAST, {name: fast, skip: mlp}]"
    )
    entries = nvfp4kit.compare(tmp_path / "all.yaml", tmp_path / "out", windows=2).entries
    assert [x.name for x in entries] == ["fast (2)", "FAST", "mine"]
    assert (entries[0].scores.data, entries[0].scores.tokens) == ("text.txt", 62)


@pytest.mark.parametrize("name", built_in(evaluations=True))
def test_the_built_in_evaluation_recipes_are_valid(name):
    assert len(candidates(read_request(name, {}))) > 2


def test_mistakes_are_found_before_any_work_and_nothing_of_the_users_is_replaced(source, tmp_path):
    (tmp_path / "out" / "fast").mkdir(parents=True)
    for recipes, output, words in [
        ([], "out", "nothing to compare"),
        (["rtn", "fast"], "out", "is from elsewhere"),
        (["rtn", {"name": "x", "skip": "nowhere"}], "out", "matches no linear layer"),
        (["rtn", {"metod": "rtn"}], "out", "Did you mean 'method'"),
        (["rtn"], "source/inside", "inside the source"),
    ]:
        with pytest.raises(NVFP4KitError, match=words):
            nvfp4kit.compare(source, tmp_path / output, recipes=recipes)
        assert not (tmp_path / output / "rtn").exists()
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(NVFP4KitError, match=r"holds a report\.md from elsewhere"):
        nvfp4kit.compare(source, tmp_path, recipes="rtn")


def test_work_is_redone_for_a_new_template_and_the_users_files_stay(source, tmp_path):
    def stages():
        seen = set()
        nvfp4kit.compare(
            source, tmp_path / "out", recipes=["rtn"], window=32, windows=2,
            progress=lambda stage, *_: seen.add(stage),
        )  # fmt: skip
        return seen

    stages()
    theirs = ["rtn/notes.md", "rtn/adapter_config.json", ".work/notes.md", "report.md"]
    for name in theirs:
        (tmp_path / "out" / name).write_text("mine")
    (source / "chat_template.jinja").write_text("{{ messages }}")

    with pytest.warns(UserWarning, match=r"kept as report\.md\.bak"):
        assert {"rtn: Writing", "rtn: Scoring"} <= stages()

    kept = {name for name, text in contents(tmp_path / "out").items() if text == b"mine"}
    assert kept == {*theirs[:-1], "report.md.bak"}
    assert not stages()
    edit_tensors(tmp_path / "out/rtn", lambda tensors: tensors["model.norm.weight"].neg_())
    with pytest.warns(UserWarning, match=r"kept as model\.safetensors\.bak"):
        assert "rtn: Writing" in stages()


def test_noise_is_called_a_difference_one_time_in_twenty():
    counts, windows = [7] * 6, torch.randn(2000, 6, 1).expand(-1, -1, 7).flatten(1)
    assert 0.03 < sum(differ(x, 0 * x, counts) for x in windows) / 2000 < 0.07
    assert differ(windows[0] + 0.01 * (5 + windows[1]), windows[0], counts)
