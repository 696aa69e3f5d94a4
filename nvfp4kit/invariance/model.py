"""Makes a whole transformers model batch-invariant, and names what it cannot vouch for."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from nvfp4kit.invariance import modules, probe
from nvfp4kit.invariance.caches import keep_the_past
from nvfp4kit.invariance.forward import InvariantForward, is_container
from nvfp4kit.invariance.positions import number_real_tokens
from nvfp4kit.invariance.sequences import follow_own_sequences
from nvfp4kit.invariance.sparse import counts_padding
from nvfp4kit.invariance.warning import InvarianceWarning as InvarianceWarning
from nvfp4kit.invariance.warning import describe, is_silenced, warn_outside
from nvfp4kit.invariance.warning import no_invariance_warning as no_invariance_warning
from nvfp4kit.models.source import position_limit
from nvfp4kit.runtime import attention
from nvfp4kit.runtime.linear import QuantizedLinear

# These look up rows, or do exactly rounded arithmetic element by element.
_INVARIANT = (
    QuantizedLinear, modules.DenseLinear, modules.DenseConv1D, modules.LayerNorm,
    modules.RMSNorm, modules.GatedRMSNorm, modules.Activation, nn.Embedding, nn.Dropout,
    nn.Identity, nn.ReLU, nn.Tanh,
)  # fmt: skip
_LONG_ROW = 4096  # the CPU's softmax sums runs of this many
_PRODUCTS = {"matmul", "bmm", "baddbmm"}
_probed: WeakKeyDictionary[nn.Module, tuple[list[object], list[str]]] = WeakKeyDictionary()


def make_invariant(model: PreTrainedModel) -> None:
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and (replacement := modules.invariant_replacement(module)):
            model.set_submodule(name, replacement.train(module.training))
    _give_our_attention(model)
    keep_the_past(model)
    number_real_tokens(model)
    follow_own_sequences(model)
    _wrap(model, "")
    _probed.pop(model, None)
    if not is_silenced.get():
        warn_outside(outside_guarantee(model))


def _give_our_attention(model: PreTrainedModel) -> None:
    """Many decoders use transformers' attention interface without declaring it. Other parts of
    such a model keep their attention, and run it under the mode."""
    text = model.config.get_text_config()
    if not model._supports_attention_backend:
        model = model if text is model.config else model.get_decoder()
        if not (isinstance(model, PreTrainedModel) and probe.is_decoder(model)):
            return
    if not model._can_set_attn_implementation():
        return
    # Ours takes what SDPA does. Code that was written for eager attention alone must show it.
    is_hybrid = "linear_attention" in (getattr(text, "layer_types", None) or ())
    is_trusted = model._supports_attention_backend or model._supports_sdpa or is_hybrid
    own, wanted = model.config._attn_implementation, None if is_trusted else probe.run(model)
    attention.register()
    model.set_attn_implementation(attention.NAME)
    if not (is_trusted or (wanted and wanted.is_near(probe.run(model)))):
        model.set_attn_implementation(own)


def _unwrapped(parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `parent` calls, which have code of their own and no InvariantForward."""
    for name, child in parent.named_children():
        forward = vars(child).get("forward")
        if isinstance(child, _INVARIANT) or "Rotary" in type(child).__name__:
            continue
        if is_container(child):
            yield from ((f"{name}.{inner}", found) for inner, found in _unwrapped(child))
        elif not isinstance(forward, InvariantForward) or forward.module() is not child:
            yield name, child


def _wrap(module: nn.Module, path: str) -> None:
    for name, child in _unwrapped(module):
        _wrap(child, f"{path}.{name}".lstrip("."))
    override = vars(module).get("forward")
    if isinstance(override, InvariantForward):  # A shallow copy has the original's.
        override = override.override
    forward = module.forward = InvariantForward(module, _wrap_new_children, override, path)
    forward.refresh()


def _wrap_new_children(parent: nn.Module) -> None:
    """Such as adapters and a resized head, which arrive after `load`."""
    for name, child in _unwrapped(parent):
        _wrap(child, f"{type(parent).__name__}.{name}")


def outside_guarantee(model: PreTrainedModel) -> list[str]:
    """The layers whose results may depend on the batch, as far as running the model has shown."""
    layout = [model.config.get_text_config()._attn_implementation, *map(type, model.modules())]
    if model not in _probed or _probed[model][0] != layout:
        with no_invariance_warning():
            _probed[model] = layout, _probe(model)
    uncovered = filter(None, (forward.uncovered() for forward in _forwards(model).values()))
    return list(dict.fromkeys([*uncovered, *_probed[model][1]]))


def _forwards(model: nn.Module) -> dict[str, InvariantForward]:
    found = ((name, vars(module).get("forward")) for name, module in model.named_modules())
    return {name: forward for name, forward in found if isinstance(forward, InvariantForward)}


def _probe(model: PreTrainedModel) -> list[str]:
    """A few tokens show any gross difference, but rounding may hide a small one. So the ops that
    each module called count too."""
    result, reasons = probe.run(model), {}
    if result and not result.agrees:
        reasons = dict.fromkeys(probe.culprits(model), "changes with padding or the cache")
    # Padding changes the order of a softmax's sum, though on a CPU only in a long row.
    may_shift = model.device.type != "cpu" or position_limit(model.config) > _LONG_ROW
    has_own = model.config.get_text_config()._attn_implementation != attention.NAME and may_shift
    for name, forward in _forwards(model).items():
        prefill, step = (forward.calls.get(decoding) for decoding in (False, True))
        if prefill and has_own and "softmax" in prefill and prefill & _PRODUCTS:
            reasons[name] = "has attention of its own"
        elif prefill and step and prefill != step:
            reasons[name] = "decodes with other ops than it reads a prompt with"
        elif counts_padding(forward.module()):
            reasons[name] = "selects keys in blocks that count the padding"
        forward.watch_again()
    return [describe(name, model.get_submodule(name), why) for name, why in reasons.items()]
