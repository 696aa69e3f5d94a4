"""Images in chat messages: reading them, and the inputs that the model's processor makes."""

import base64
import hashlib
import inspect
import io
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor
from transformers import PreTrainedConfig

from nvfp4kit.errors import CheckpointError, InputError, first_line
from nvfp4kit.models.source import load_tokenizer

# Pillow would hand some other formats, such as EPS, to an external program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MOST_PIXELS = 80_000_000


def source_of(part: Mapping[str, Any]) -> Any:
    """What a part of a message gives as its image, in transformers' layout or in OpenAI's."""
    for key in ("image", "path", "url", "image_url", "base64"):
        if (source := part.get(key)) is not None:
            source = source.get("url") if isinstance(source, Mapping) else source
            is_bare = key == "base64" and not str(source).startswith("data:")
            return f"data:;base64,{source}" if is_bare else source
    raise InputError(f'an image needs an "image", "path" or "url", unlike {reprlib.repr(part)}')


def read_image(source: Any) -> Image.Image:
    """Upright and in RGB, on white where it is transparent."""
    is_path = isinstance(source, str | os.PathLike) and not str(source).startswith("data:")
    name = f"the image {str(source)[:200]}" if is_path else "an image"
    try:
        if isinstance(source, Image.Image):
            return _plain(source)
        Image.init()
        known = [format for format in FORMATS if format in Image.OPEN]
        with Image.open(_file(source), formats=known) as image:
            return _plain(image)
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name} is not in one of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise InputError(f"cannot read {name}: {first_line(error)}") from error


def _file(source: Any) -> Path | io.BytesIO:
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"it must be a PIL image, a path or bytes, not {type(source).__name__}")
    if isinstance(source, str) and re.match(r"(?i)data:|[a-z][a-z0-9+.-]+://", source):
        url = urlsplit(source)
        if url.scheme == "data":
            return io.BytesIO(base64.b64decode(source.partition(",")[2]))
        if url.scheme != "file" or url.netloc not in ("", "localhost"):
            raise ValueError("URLs are never fetched. Download it, and give its path")
        source = unquote(url.path)
    if not (path := Path(source).expanduser()).is_file():
        raise ValueError("it is not a file" if path.exists() else "there is no such file")
    return path


def _plain(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MOST_PIXELS:  # known before any pixel is decoded
        raise ValueError(f"{image.width} x {image.height} is not 1 to {MOST_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip it to 8 bits.
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_processor(folder: Path, config: PreTrainedConfig) -> Any:
    try:
        found = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each processor fails in its own way.
        try:
            found = _for_images_alone(folder, config)
        except Exception:
            reason = first_line(error)
            raise CheckpointError(f"cannot read the processor in {folder}: {reason}") from error
    if not hasattr(found, "image_processor"):
        raise CheckpointError(f"{folder} has no image processor")
    return found


def _for_images_alone(folder: Path, config: PreTrainedConfig) -> Any:
    """Without its parts for video and audio, which need libraries such as torchvision."""
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    named = inspect.signature(kind).parameters
    settings = {name: x for name, x in kind.get_processor_dict(folder)[0].items() if name in named}
    parts = dict.fromkeys(kind.get_attributes())
    parts["tokenizer"] = load_tokenizer(folder, config)
    saved = transformers.ImageProcessingMixin.get_image_processor_dict(folder)[0]
    name = saved["image_processor_type"].removesuffix("Fast").removesuffix("Pil")
    parts["image_processor"] = getattr(transformers, f"{name}Pil").from_dict(saved)
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**settings | parts)


class Images:
    """The model's inputs for one prompt with images, which all its samples share.

    From token `end` on, the prompt is plain text that changes nothing before it. Different images
    have the same placeholder tokens, so a `digest` of the pixels and of those tokens names them.
    """

    def __init__(self, process: Callable[[], dict[str, Any]], placeholder: int | None) -> None:
        self._process, inputs = process, process()
        self._inputs: dict[str, Any] | None = inputs
        self.ids: list[int] = inputs["input_ids"][0].tolist()
        self.nbytes = sum(x.nbytes for x in _tensors(inputs))
        marks = [
            (x[0] != x[0, -1]).view(len(self.ids), -1).any(1)
            for name, x in inputs.items()
            if self._is_by_token(x) and name not in ("input_ids", "attention_mask")
        ]
        marks.append(inputs["input_ids"][0] == (-1 if placeholder is None else placeholder))
        # Token types that mark nothing may make the whole prompt bidirectional, as PaliGemma's do.
        self.end = max(int(x.nonzero()[-1]) + 1 if x.any() else len(x) for x in marks)
        self.digest = self._digest(inputs)

    def _is_by_token(self, value: Any) -> bool:
        is_whole = isinstance(value, Tensor) and not value.is_floating_point()
        return is_whole and value.shape[:2] == (1, len(self.ids))

    def _digest(self, inputs: dict[str, Any]) -> bytes:
        digest = hashlib.sha256()
        for tensor in _tensors(inputs):
            tensor = tensor[:, : self.end] if self._is_by_token(tensor) else tensor
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.digest()

    def release(self) -> None:
        """Make the inputs again when they are needed, and hold no pixels until then."""
        self._inputs = None

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        inputs = self._inputs or self._process()
        if not self._inputs and self._digest(inputs) != self.digest:
            raise InputError("an image changed while its prompt was waiting")
        return dict(transformers.BatchFeature(inputs).to(device, dtype=dtype))


def _tensors(inputs: dict[str, Any]) -> list[Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(inputs) if isinstance(x, Tensor)]
