"""What layer names say: which layers servers fuse or rename, and their order."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

# Siblings that servers fuse into one matrix, which can have only one tensor scale.
FUSED = [
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj", "g_a_proj", "o_gate_proj",
     "output_gate_proj", "index_q_proj", "index_k_proj", "sparse_indexer_q", "sparse_indexer_k",
     "sparse_indexer_z", "v_proj_current", "v_proj_delayed", "q_a_proj", "kv_a_proj_with_mqa",
     "kv_proj"},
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
_IN_BLOCK = re.compile(r"(?P<block>.*?(?<![^.])(?P<number>\d{1,9})\.)(?P<path>.+)")
_EXPERT = re.compile(r"(.*experts)\.\d+\.\w+")
_LATER_EXPERT = re.compile(r"experts\.[1-9]")  # Servers ask about the first alone.
_STACK = re.compile(r"(.*experts)\.\w+(\.weight)?")
_KEPT = ("self_attn.", "mlp.")  # Servers build these under the same names.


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
    """For experts that stay in their stacks, a layer of the first, which servers ask about."""
    stacks = (_STACK.fullmatch(key) for key, shape in shapes.items() if len(shape) == 3)
    return list(dict.fromkeys(f"{found[1]}.0.down_proj" for found in stacks if found))


def aliases(names: Collection[str], others: Collection[str]) -> list[str]:
    """More names and globs for these layers, by which a server finds them and none of the others.
    vLLM matches a config against the name that it builds a layer under, not the stored one."""
    known = {*names, *others}
    taken = {glob for name in others for glob in _globs(name)}
    found = [other for name in names for other in _asked_with(name) if other not in known]
    # The modules between a block and its layers may be renamed, as `mamba` is to `mixer`.
    for at in filter(None, map(_IN_BLOCK.fullmatch, [*names, *found])):
        if not (at["path"].startswith(_KEPT) or _LATER_EXPERT.search(at["path"])):
            found += [glob for glob in _globs(at[0]) if glob not in taken][:1]
    # In a block with both, as Falcon-H1's, attention has no name of its own, and the mixer is
    # numbered on from the last block.
    places = list(filter(None, map(_IN_BLOCK.fullmatch, known)))
    mixing, attending = (
        {at["block"] for at in places if at["path"].startswith(part)}
        for part in ("mamba.", "self_attn.")
    )
    for at in filter(None, map(_IN_BLOCK.fullmatch, names)):
        if at["block"] in mixing and at["block"] in attending:
            part, _, leaf = at["path"].partition(".")
            mixer = f"model.{len(mixing) + int(at['number'])}.mixer.{leaf}"
            found += {"mamba": [mixer], "self_attn": [at["block"] + leaf]}.get(part, [])
    return list(dict.fromkeys(found))


def _asked_with(name: str) -> list[str]:
    """A server asks about all of q, k and v, though Gemma 4 may store no v. It may ask about the
    first expert under the usual names, whatever the stored ones."""
    parent, _, leaf = name.rpartition(".")
    if parent.endswith("experts.0"):
        return [f"{parent}.{role}_proj" for role in ("gate", "up", "down")]
    return [f"{parent}.k_proj", f"{parent}.v_proj"] if leaf == "q_proj" else []


def _globs(name: str) -> list[str]:
    """The layer's block, any modules, and more and more of the end of its name."""
    at = _IN_BLOCK.fullmatch(name)
    parts = at["path"].split(".") if at else []
    return [f"{at['block']}*.{'.'.join(parts[-n:])}" for n in range(1, len(parts)) if at]


def natural(key: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]
