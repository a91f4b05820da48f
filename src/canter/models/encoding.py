"""How a model makes one vector or score of a text: as sentence-transformers reads a folder, and llama.cpp a GGUF."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.checkpoint.files import contents, read_json
from canter.checkpoint.hub.names import MODULES
from canter.checkpoint.kinds import GGUF_POOLINGS
from canter.checkpoint.safetensors_file import read_folder
from canter.errors import ModelError, UnsupportedError
from canter.graph.graph import Graph
from canter.graph.ops import linear, tanh, wanted
from canter.graph.tensor import Tensor, expect
from canter.graph.texts import over_whole_texts, pool
from canter.models.layers import project
from canter.models.model import Model
from canter.models.scope import Scope
from canter.quant import Weight
from canter.quant.decode import decode
from canter.text.passages import PassageFormat

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"


@dataclass(frozen=True)
class Dense:
    weight: Weight
    bias: Weight | None = None
    tanh: bool = False


@dataclass(frozen=True, kw_only=True)
class Encoding:
    ranks: bool = False  # it scores a pair of texts
    pooling: str = "mean"
    layers: tuple[Dense, ...] = ()  # after the pooling
    context: int  # the longest text that it was made for
    format: PassageFormat = field(default_factory=PassageFormat)


def read_encoding(model: Model) -> Encoding:
    if isinstance(model.checkpoint, GgufCheckpoint):
        return _from_gguf(model, model.checkpoint)
    return _from_folder(model, model.checkpoint)


def trace_encoder(model: Model, encoding: Encoding, context: int, token_id: Callable[[str], int | None]) -> Graph:
    """Its output is "pooled"."""
    weights = Scope(model.weights)
    config = replace(model.config, context=context, tied="output.weight" not in model.weights)
    x = model.family.forward(weights, config)["hidden"]
    if encoding.pooling in ("mean", "max"):
        x = pool(x, "mean" if encoding.pooling == "mean" else "max")
    x = wanted(x)
    if encoding.ranks and config.both_ways:
        x = project(tanh(project(x, weights, "cls", x.width)), weights, "cls.output", 1)
    elif encoding.ranks:
        x = _yes_over_no(x, weights, token_id)
    for layer in encoding.layers:
        x = linear(x, layer.weight, layer.bias)
        x = tanh(x) if layer.tanh else x
    weights.taken.update(name for name in model.weights if name.startswith("dense_"))
    weights.refuse_unused(model.name, model.family.architecture)
    return over_whole_texts(Graph({"pooled": x}), both_ways=config.both_ways)


def _yes_over_no(x: Tensor, weights: Scope, token_id: Callable[[str], int | None]) -> Tensor:
    """A decoder's score is the logit of "yes" less that of "no". A GGUF keeps just those two rows of the head."""
    if head := weights.get("cls.output.weight"):
        expect(head, 2, x.width)
        yes, no = head.values()
    else:
        head = weights.get("output.weight") or weights["token_embd.weight"]
        tokens = [token for token in map(token_id, ("yes", "no")) if token is not None and token < head.rows]
        if len(tokens) < 2:
            raise ModelError("the reranker's vocabulary lacks the token yes or no")
        yes, no = decode(head.format, head.read()[tokens]).reshape(2, -1)
    return linear(x, Weight.of(head.name, [yes - no]))


def _from_gguf(model: Model, checkpoint: GgufCheckpoint) -> Encoding:
    """The file does not say whether vectors are normalized. llama.cpp and Ollama give them so."""
    keys, context = checkpoint.keys.under(f"{checkpoint.architecture}."), model.config.context
    pooling = GGUF_POOLINGS.get(keys.choice("pooling_type", 0, *GGUF_POOLINGS), "mean")
    if pooling == "rank" or "cls.output.weight" in model.weights:
        if model.config.both_ways:
            return Encoding(ranks=True, pooling="cls", context=context)
        question = checkpoint.keys.text("tokenizer.chat_template.rerank")
        return Encoding(ranks=True, pooling="lasttoken", context=context, format=PassageFormat(question=question))
    names = [name for name in ("dense_2", "dense_3") if f"{name}.weight" in model.weights]
    layers = tuple(Dense(model.weights[f"{name}.weight"], model.weights.get(f"{name}.bias")) for name in names)
    return Encoding(pooling=pooling, layers=layers, context=context, format=PassageFormat(normalized=True))


def _from_folder(model: Model, checkpoint: HubCheckpoint) -> Encoding:
    folder = checkpoint.folder
    settings, stored = _keys(folder / "sentence_bert_config.json"), _keys(folder / "config_sentence_transformers.json")
    longest = _keys(folder / "tokenizer_config.json").real("model_max_length", model.config.context, least=1, most=1e40)
    prompts = stored.nested("prompts")
    format = PassageFormat(
        prompts={name: prompts.text(name, "") for name in prompts.values},
        default_prompt=stored.choice("default_prompt_name", None, *prompts.values),
        lowercase=settings.flag("do_lower_case", False),
    )
    context = min(settings.integer("max_seq_length", int(longest)), model.config.context)
    encoding, modules = Encoding(context=context, format=format), _modules(folder)
    if checkpoint.classifies:
        return replace(encoding, ranks=True, pooling="cls")
    if question := model.config.question:
        return replace(encoding, ranks=True, pooling="lasttoken", format=PassageFormat(question=question))
    for index, (kind, path) in enumerate(modules):
        if (index, kind) == (1, "Pooling"):
            encoding = replace(encoding, pooling=_pooling(_keys(path / "config.json", needed=True)))
        elif index > 1 and kind == "Dense" and not encoding.format.normalized:
            encoding = replace(encoding, layers=(*encoding.layers, _dense(path)))
        elif index > 1 and kind == "Normalize":
            encoding = replace(encoding, format=replace(format, normalized=True))
        elif (index, kind) != (0, "Transformer"):
            raise UnsupportedError(f"module {index} of {folder / MODULES}, {kind[:64]!r}, is not supported there")
    return encoding


def _keys(path: Path, needed: bool = False) -> Metadata:
    return Metadata(read_json(path) if needed or path.exists() else {}, str(path))


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder."""
    path = folder / MODULES
    if not path.exists():
        return []
    with contents(path) as data:
        try:
            listed = Metadata({"modules": json.loads(data[: 1 << 20])}, str(path))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
    modules = [each.nested("modules") for each in listed.each("modules")]
    if not all(re.fullmatch(r"[\w-]*", module.text("path")) for module in modules):
        raise ModelError(f"{path} names a module that is not in a folder beside it")
    return [(module.text("type").rpartition(".")[2], folder / module.text("path")) for module in modules]


def _pooling(keys: Metadata) -> str:
    modes = [mode for flag, mode in _POOLING_FLAGS.items() if keys.flag(flag, False)]
    keys = keys.with_defaults({"pooling_mode": modes[0] if len(modes) == 1 else modes or None})
    keys.require({"include_prompt": True})
    return keys.choice("pooling_mode", "mean", "cls", "lasttoken", "max")


def _dense(folder: Path) -> Dense:
    keys = _keys(folder / "config.json", needed=True)
    keys.require({"use_residual": False, "module_input_name": "sentence_embedding"})
    weights: Mapping[str, Weight] = read_folder(folder, lambda name: True)
    own = Scope(weights, "linear.")
    return Dense(own["weight"], own.get("bias"), keys.choice("activation_function", _TANH, _IDENTITY) == _TANH)
