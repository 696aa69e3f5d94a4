"""The forms in which a chat message may hold an image, and the errors for bad ones."""

import base64
import io
import json
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nvfp4kit
import tiny_vision
from nvfp4kit import NVFP4KitError, generate
from nvfp4kit.generation.images import read_image
from tiny_vision import chat, picture

OPTIONS = {"max_new_tokens": 2, "logprobs": True, "stop_tokens": ()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.packed(tmp_path_factory, "llava")


@pytest.fixture(scope="module")
def model(folder):
    return nvfp4kit.load(folder, "cpu")


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_every_layout_gives_the_same_result(model, tmp_path):
    (path := tmp_path / "a b.PNG").write_bytes(data := encoded(picture(0)))
    text = base64.b64encode(data).decode()
    forms = [
        picture(0), path, data, {"type": "image", "path": str(path)},
        {"type": "image", "url": path.as_uri()}, {"type": "image", "base64": text},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
        {"type": "input_image", "image_url": str(path)},
    ]  # fmt: skip
    other, first, *rest = generate(model, [chat(x, "Hi") for x in (picture(1), *forms)], **OPTIONS)
    assert other != first and rest == [first] * len(rest)


def test_the_manuals_example_runs(folder, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "generation.md").read_text("utf-8")
    (example,) = re.findall(r"```py\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "smolvlm")
    picture(0).save("photo.png")
    exec(example, {"nvfp4kit": nvfp4kit, "print": (printed := []).append})
    assert printed == [generate(nvfp4kit.load(folder), chat(picture(0), "What is this?")).text]


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(picture(0).transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert read_image(turned).tobytes() == picture(0).tobytes()


def test_transparency_is_white_and_sixteen_bits_are_scaled():
    assert read_image(encoded(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((2, 2), 100 * 257, np.uint16))
    assert read_image(encoded(deep)).getpixel((0, 0)) == (100, 100, 100)


def huge():
    """The header of a PNG of 900 million pixels."""
    data = encoded(picture(0))
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "image", "path": "missing.png"}, "missing.png: there is no such file"),
        ({"type": "image", "path": "."}, "not a file"),
        ({"type": "image"}, 'needs an "image"'),
        ({"type": "image_url", "image_url": {"url": "https://host.invalid/a"}}, "never fetched"),
        ({"type": "video", "path": "a.mp4"}, "holds 'video'"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not in one of the formats"),
        (encoded(picture(0))[:200], "truncated"),
        (huge(), "pixels"),
        (Image.new("1", (9000, 9000)), "9000 x 9000"),
        (Image.new("RGB", (0, 5)), "0 x 5"),
        (3, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(part, message, model):
    with pytest.raises(NVFP4KitError, match=message):
        generate(model, chat(part, "Hi"))


def test_text_that_holds_the_placeholder_is_refused_beside_an_image(model):
    with pytest.raises(NVFP4KitError, match=r"processor refused|cannot read prompt 0"):
        generate(model, chat(picture(0), "What is <image>?"))


def test_a_template_that_drops_the_image_is_refused(model, folder):
    processor = tiny_vision.processor("llava", folder)
    processor.chat_template = "{{ messages[0].content[1].text }}"
    with pytest.raises(NVFP4KitError, match=r"processor refused|cannot read prompt 0"):
        generate(model, chat(picture(0), "Hi"), processor=processor)


def test_pixels_beyond_the_budget_are_read_again(model, tmp_path, monkeypatch):
    paths = [tmp_path / f"{seed}.png" for seed in range(2)]
    for seed, path in enumerate(paths):
        picture(seed).save(path)
    prompts = [chat(path, "Hi") for path in paths]
    wanted = generate(model, prompts, **OPTIONS)
    monkeypatch.setattr("nvfp4kit.generation.api.HELD_IMAGE_BYTES", 0)
    assert generate(model, prompts, **OPTIONS) == wanted
    nvfp4kit.free_cache(model)
    with pytest.raises(NVFP4KitError, match="changed"):
        generate(model, prompts, progress=lambda *_: picture(9).save(paths[1]), max_batch_size=1)


def test_text_uses_a_template_that_only_the_processor_has(model, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    template = (copy / "chat_template.jinja").read_text()
    (copy / "chat_template.jinja").unlink()
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    found = generate(nvfp4kit.load(copy, "cpu"), "Hi", chat=True, **OPTIONS)
    assert found == generate(model, "Hi", chat=True, **OPTIONS)
