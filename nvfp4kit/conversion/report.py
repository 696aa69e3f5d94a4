"""What `quantize` tells its caller."""

from collections import defaultdict

from pydantic import BaseModel

from nvfp4kit.checkpoint.shards import Shards
from nvfp4kit.conversion.estimate import Needs
from nvfp4kit.conversion.plan import Plan
from nvfp4kit.evaluation.scores import Scores
from nvfp4kit.formats.spec import FP8
from nvfp4kit.recipe.schema import Recipe


class Sizes(BaseModel):
    """Bytes of tensors, without headers and side files."""

    fp32_bytes: int
    source_bytes: int
    packed_bytes: int


class LeftDense(BaseModel):
    reason: str
    bytes: int
    tensors: list[str]


class Distillation(BaseModel):
    """The KL is on the held-out rows: before training, and at the step that was kept."""

    held_out_rows: int
    continued_rows: int = 0  # that the model wrote, going on from passages of a short text
    steps: int
    chosen_step: int
    kl_before: float
    kl_after: float


class Widened(BaseModel):
    """Layers that carry massive activations."""

    layers: list[str]
    format: str  # that they are kept in
    first_token_kl: float  # that rounding them alone to NVFP4 would cost, to second order


class Calibration(BaseModel):
    data: str
    rows: int
    tokens: int
    fallbacks: dict[str, int] = {}  # how many layers took each
    unreached_experts: list[str] = []  # that the router gave none of the tokens
    widened: list[Widened] = []
    distillation: Distillation | None = None

    @property
    def amount(self) -> str:
        return f"{self.tokens:,} tokens" if self.tokens else f"{self.rows:,} inputs"


class Report(BaseModel):
    version: int = 1
    model: str
    output: str
    written: bool
    recipe: Recipe
    packed_layers: int
    fp8_layers: list[str] = []  # those of them that are in FP8
    bits_per_weight: float = 4.5  # over the layers that could be quantized
    quantized_layers: Sizes
    whole_model: Sizes
    left_dense: list[LeftDense]
    left_behind: list[str] = []  # the source's files that are no part of the model
    merged_adapter: bool = False
    needs: Needs | None = None
    calibration: Calibration | None = None
    not_calibrated: str | None = None  # why auto fell back to fast
    scores: Scores | None = None
    not_scored: str | None = None  # why not
    log: str | None = None  # the file


def describe(plan: Plan, output: str, needs: Needs) -> Report:
    source = plan.source
    layers = plan.layers
    stored = plan.source.shards.entries
    by_reason = defaultdict(list)
    for key, reason in plan.dense.items():
        by_reason[reason].append(key)
    left = [
        LeftDense(reason=reason, bytes=sum(stored[key].nbytes for key in keys), tensors=keys)
        for reason, keys in by_reason.items()
    ]
    before = [layer.key for layer in layers]
    whole = sum(entry.nbytes for entry in plan.entries.values())
    return Report(
        model=source.name,
        output=output,
        written=False,
        recipe=plan.recipe,
        needs=needs,
        left_behind=source.left_behind,
        merged_adapter=source.adapter is not None,
        packed_layers=len(layers),
        fp8_layers=plan.scheme.wider.get(FP8, []),
        bits_per_weight=round(plan.mean_bits, 3),
        quantized_layers=_sizes(source.shards, before, whole - sum(kept.bytes for kept in left)),
        whole_model=_sizes(source.shards, list(stored), whole),
        left_dense=sorted(left, key=lambda kept: -kept.bytes),
    )


def _sizes(shards: Shards, keys: list[str], packed: int) -> Sizes:
    entries = [shards.entries[key] for key in keys]
    return Sizes(
        fp32_bytes=sum(4 * e.numel if e.dtype.is_floating_point else e.nbytes for e in entries),
        source_bytes=sum(map(shards.stored_bytes, keys)),
        packed_bytes=packed,
    )
