"""What layer names say: which layers servers fuse or rename, and their order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

# Siblings that servers fuse into one matrix, which can have only one tensor scale.
FUSED = [
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj", "g_a_proj", "o_gate_proj",
     "output_gate_proj", "index_q_proj", "index_k_proj", "sparse_indexer_q", "sparse_indexer_k",
     "sparse_indexer_z", "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"},
    {"query", "key", "value"},
    {"query_proj", "key_proj", "value_proj"},
    {"q", "k", "v"},
    {"q_lin", "k_lin", "v_lin"},
    {"wq", "wk", "wv"},
    {"wq_du", "wk_dv", "wv_dv", "wr_du"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"wi_0", "wi_1"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
    {"wq_a", "wkv_a_with_mqa", "wkv", "wgate"},
]  # fmt: skip
_FUSED_AS = {leaf: str(number) for number, leaves in enumerate(FUSED) for leaf in leaves}
# Layers that no server fuses with a sibling: those that are stored fused, output projections, and
# the second halves of low-rank pairs.
_ALONE = re.compile(
    r"(.*_)?(qkvz?|ba|gate_up|w?o|out|output|down|b|dt)(_(proj|projection|linear|lin|a))?"
    r"|dense|c_proj|w2|fc2.*|.*_to_h|per_layer_.*",
    re.IGNORECASE,
)
_IN_BLOCK = re.compile(r"(.*?(?<![^.])\d+\.)(.+)")
_EXPERT = re.compile(r"(.*experts)\.\d+\.\w+")
_STACK = re.compile(r"(.*experts)\.\w+(\.weight)?")
_KEPT = ("self_attn.", "mlp.", "block_sparse_moe.")  # Servers build these under the same names.


def fused_as(name: str) -> tuple[str, str]:
    """The same for the layers that servers fuse."""
    parent, _, leaf = name.rpartition(".")
    return parent, _FUSED_AS.get(leaf, f".{leaf}")


def unknown_siblings(widths: Mapping[str, int]) -> Iterator[list[str]]:
    """Of layers with these input widths, siblings that may read one input and so be fused, though
    FUSED lacks one of their names."""
    siblings = defaultdict(list)
    for name, width in widths.items():
        parent, _, leaf = name.rpartition(".")
        if leaf in _FUSED_AS or not _ALONE.fullmatch(leaf):
            siblings[parent, width].append(leaf)
    for (parent, _), leaves in siblings.items():
        if len(leaves) > 1 and not _FUSED_AS.keys() >= set(leaves):
            yield [f"{parent}.{leaf}" for leaf in leaves]


def experts_of(name: str) -> str | None:
    """The block of experts that holds this layer, if one does."""
    found = _EXPERT.fullmatch(name)
    return found[1] if found else None


def dense_experts(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """For experts that stay in their stacks, the first one's layers, which servers ask about."""
    stacks = (_STACK.fullmatch(key) for key, shape in shapes.items() if len(shape) == 3)
    blocks = dict.fromkeys(found[1] for found in stacks if found)
    return [f"{block}.0.{role}_proj" for block in blocks for role in ("gate", "up", "down")]


def renaming_globs(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Globs that find these layers, and none of the others, in a server that renames the modules
    between a block and its layers, as vLLM turns `layers.0.mamba.in_proj` into `mixer.in_proj`."""
    taken = {_glob(name) for name in others}
    renamed = (x for x in names if (at := _IN_BLOCK.fullmatch(x)) and not at[2].startswith(_KEPT))
    return [glob for glob in dict.fromkeys(map(_glob, renamed)) if glob not in taken and glob]


def _glob(name: str) -> str:
    found = _IN_BLOCK.fullmatch(name)
    return f"{found[1]}*.{name.rpartition('.')[2]}" if found and "." in found[2] else ""


def natural(key: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]
