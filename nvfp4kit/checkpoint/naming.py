"""What layer names say: which layers servers fuse, and their order."""

# Siblings that servers fuse into one matrix, which can have only one tensor scale.
FUSED = [
    {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_proj",
     "q_a_proj", "kv_a_proj_with_mqa", "kv_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
    {"wq_a", "wkv_a_with_mqa", "wkv", "wgate"},
]  # fmt: skip
_FUSED_AS = {leaf: str(number) for number, leaves in enumerate(FUSED) for leaf in leaves}


def fused_as(name: str) -> tuple[str, str]:
    """The same for the layers that servers fuse."""
    parent, _, leaf = name.rpartition(".")
    return parent, _FUSED_AS.get(leaf, f".{leaf}")


def natural(key: str) -> list[str]:
    """Sorts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]
