import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvfp4kit.errors import RecipeError
from nvfp4kit.recipe.schema import Recipe, built_in_recipes, read_recipe


def read(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_recipe(path)


def test_the_built_in_recipes():
    assert {name: read_recipe(name).method for name in built_in_recipes()} == {
        "auto": "gptq",
        "best": "distill",
        "best-w4a4": "distill",
        "calibrated": "gptq",
        "w4a4": "gptq",
        "fast": "search",
        "rtn": "rtn",
    }
    assert read_recipe("RTN") == Recipe(method="rtn")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffmethod: rtn",
        "# café\r\n\r\nmethod: rtn\r\n",
        "Method: RTN\n",
        "method: rtn".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(content, tmp_path):
    assert read(tmp_path, content) == Recipe(method="rtn")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("methd: rtn", "unknown key 'methd'. Did you mean 'method'"),
        ("method: awq", "sets method to 'awq', but it should be 'rtn', 'search'"),
        ("bits: 4.2", "sets bits to 4.2, but it should be greater than or equal to 4.5"),
        ("pin: {a: int8}", "sets pin to 'int8', but it should be 'nvfp4'"),
        ("pin:\n  a: fp8\n  a: dense", "line 3 sets a a second time"),
        ("skip: {a: b}", "should be a valid list"),
        ("method: rtn\nMethod: search", "line 2 sets method a second time"),
        ("method: [", "not valid YAML"),
        ("method: !!python/object/apply:os.getcwd []", "uses a YAML tag"),
        ("", "must hold settings"),
        ("[" * 100_000, "nested more than"),
        ("a: &a [1]\nb: [*a, *a]", r"alias \*a"),
        ("#" * 300_000, "over the limit"),
        (b"method: \xe9", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_recipe_is_named_in_one_line(content, message, tmp_path):
    with pytest.raises(RecipeError, match=message) as caught:
        read(tmp_path, content)
    assert "mine.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(RecipeError, match="fast, rtn"):
        read_recipe("fastest")


PIECES = [
    "method",
    ": ",
    "rtn",
    "\n",
    "[",
    "}",
    "- ",
    "? ",
    "!!int ",
    "!!timestamp ",
    "!!bool ",
    "<<",
    "1",
    "'",
    "---",
]


@given(st.lists(st.sampled_from(PIECES), max_size=9))
def test_any_text_gives_a_recipe_or_a_recipe_error(tmp_path_factory, pieces):
    with contextlib.suppress(RecipeError):
        assert isinstance(
            read(tmp_path_factory.mktemp("recipe"), "method: " + "".join(pieces)), Recipe
        )


@pytest.mark.parametrize(("space", "name"), [("\xa0", "no-break space"), ("\t", "tab")])
def test_white_space_that_yaml_refuses_is_named(space, name, tmp_path):
    (tmp_path / "a.yaml").write_text(f"method:{space}rtn\nseed: 1", encoding="utf-8")
    with pytest.raises(RecipeError, match=f"holds a {name}"):
        read_recipe(tmp_path / "a.yaml")
