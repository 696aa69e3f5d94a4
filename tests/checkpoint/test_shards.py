import json
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from nvfp4kit.checkpoint.headers import INDEX
from nvfp4kit.checkpoint.shards import DTYPES, Entry, open_shards
from nvfp4kit.checkpoint.writer import ShardWriter
from nvfp4kit.errors import CheckpointError
from support import needs_gpu
from tiny_models import stored_tensors

SHAPES = st.lists(st.integers(0, 5), max_size=3).map(tuple)
ENTRIES = st.builds(Entry, st.sampled_from(list(DTYPES.values())), SHAPES)


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@given(st.lists(ENTRIES, min_size=1, max_size=6), st.integers(1, 400))
def test_safetensors_reads_back_what_was_written(tmp_path_factory, listed, shard_bytes):
    folder, entries = (
        tmp_path_factory.mktemp("shards"),
        {f"é{i}.w": e for i, e in enumerate(listed)},
    )
    tensors = {key: torch.randint(2, e.shape).to(e.dtype) for key, e in entries.items()}
    with mock.patch("nvfp4kit.checkpoint.writer.SHARD_BYTES", shard_bytes):
        writer = ShardWriter(folder, entries)
    for key, tensor in tensors.items():
        for rows in tensor.split(2) if tensor.ndim else [tensor]:
            writer.append(key, rows)
    writer.check_complete()
    found, shards = stored_tensors(folder), open_shards(folder)
    assert shards.entries == entries
    for key, tensor in tensors.items():
        assert raw(found[key]) == raw(shards.read(key)) == raw(tensor)
        with mock.patch("nvfp4kit.checkpoint.shards.PIECE_BYTES", 8):
            assert [byte for piece in shards.pieces(key) for byte in raw(piece)] == raw(tensor)


@given(st.floats(0, 1, exclude_max=True))
def test_a_shard_cut_anywhere_is_refused(checkpoints, tmp_path_factory, share):
    whole, folder = (
        (checkpoints()[0] / "model.safetensors").read_bytes(),
        tmp_path_factory.mktemp("cut"),
    )
    (folder / "model.safetensors").write_bytes(whole[: int(len(whole) * share**4)])
    with pytest.raises(CheckpointError, match="cut off or damaged"):
        open_shards(folder)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../x.safetensors"}, "points outside"),
        ({"a": "/x.safetensors"}, "points outside"),
        ({"a": "gone.safetensors"}, "gone.safetensors is missing"),
        ({"a": "part.safetensors"}, "puts a in part.safetensors, which lacks it"),
        ([], "no weight_map"),
    ],
)
def test_an_index_that_is_wrong_is_refused(weight_map, message, source):
    (source / "model.safetensors").rename(source / "part.safetensors")
    (source / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match=message):
        open_shards(source)


@needs_gpu
def test_a_gpu_gets_the_same_bytes_in_any_number_of_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("nvfp4kit.checkpoint.shards.PIECE_BYTES", 24)
    tensors = {str(n): torch.randn(3, n).bfloat16() for n in (0, 1, 12, 16, 17, 100)}
    save_file(tensors | {"scalar": torch.tensor(2.0)}, tmp_path / "model.safetensors")
    shards, gpu = open_shards(tmp_path), torch.device("cuda")
    assert shards.read("scalar", gpu).item() == 2
    for key, tensor in tensors.items():
        assert torch.equal(shards.read(key, gpu).cpu(), tensor)
        assert torch.equal(shards.read(key, gpu, 2).cpu(), tensor[2])
