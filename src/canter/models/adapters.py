"""Fitting LoRA adapters to a model of any family.

An adapter's B has a row for each output of the matrix that it changes. So the family's own reader is shown the Bs in
place of those matrices, and it renames, splits and reorders them just as it does the model's. Each result still has the
name of the tensor that it came from, which leads to its A.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.checkpoint.adapters import AdapterFile
from canter.errors import ModelError, UnsupportedError
from canter.graph.adapters import AdaptedWeight, LowRank
from canter.graph.ops import Linear
from canter.models.family import AdapterTerm, find_family
from canter.models.heads.head import FLOAT_ERROR
from canter.models.model import Model, trace
from canter.models.rearranging import NamedWeights, transposed
from canter.models.scope import Scope
from canter.quant import Weight
from canter.quant.decode import decode


def with_adapters(model: Model, adapters: Sequence[AdapterFile]) -> Model:
    """The same model, whose matrices carry the terms of these adapters, numbered from 1."""
    ops = (tensor.op for tensor in trace(model, model.config.context).tensors)
    plain = {op.weights[0] for op in ops if isinstance(op, Linear) and len(op.weights[0].shape) == 2}
    terms: dict[str, dict[int, LowRank]] = defaultdict(dict)
    for number, adapter in enumerate(adapters, 1):
        for name, term in _terms(adapter, model, plain):
            terms[name][number] = term
    adapted = {
        name: AdaptedWeight(weight.name, weight.format, weight.shape, weight.read, terms[name])
        for name, weight in model.weights.items()
        if name in terms
    }
    return replace(model, weights={**model.weights, **adapted})


def _terms(adapter: AdapterFile, model: Model, plain: set[Weight]) -> Iterator[tuple[str, LowRank]]:
    """By the names of the model's matrices. Only `plain` ones, which just multiply their input, can be adapted."""
    unplaced = dict.fromkeys(adapter.pairs)
    for name, up in _read_as_model(adapter, model).items():
        stored = up.name.partition(" (")[0]
        if stored not in adapter.pairs:  # the reader has made it up
            continue
        if name == "output.weight" and model.config.tied:
            name = "token_embd.weight"
        (down, _, scale), matrix = adapter.pairs[stored], model.weights.get(name)
        if matrix is None or matrix not in plain:
            raise _no_place(adapter, stored, model)
        if (*up.shape[:-1], down.columns) != matrix.shape:
            sizes = f"{stored} is {(up.rows, down.columns)} there, and {matrix.shape} in the model"
            raise ModelError(f"{adapter.path} is not an adapter of {model.name}: {sizes}")
        if adapter.output_matrix and stored == "lm_head.weight" and not _is_same(adapter.output_matrix, matrix):
            raise UnsupportedError(f"{adapter.path} replaces lm_head as a whole; merge it into its base model first")
        prefix, _, part = name.removesuffix(".weight").rpartition(".")
        term = AdapterTerm(prefix, part, down.values(), up.values(), from_gguf=adapter.architecture is not None)
        term = model.family.reorder_adapter(term, model)
        halves = term.down, term.up
        if not all(np.isfinite(half).all() for half in halves):
            raise ModelError(f"{adapter.path} is damaged: it has numbers for {stored} that are not finite")
        # The model will multiply the matrix's whole result by any factor that its file has taken out.
        yield name, LowRank.of(*halves, scale / (Scope(model.weights).factor(name.removesuffix(".weight")) or 1))
        unplaced.pop(stored, None)
    if unplaced:
        raise _no_place(adapter, next(iter(unplaced)), model)


def _no_place(adapter: AdapterFile, stored: str, model: Model) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.path} adapts {stored:.200}, which is not a plain matrix of {model.name}'s language model; "
        "if it is an adapter of this model, merge it in first"
    )


def _is_same(saved: Weight, own: Weight) -> bool:
    """Whether no row differs by more than their formats explain. Training may have changed only a few."""
    if saved.shape != own.shape:
        return False
    error = FLOAT_ERROR + 4 * 2 ** (-8 * own.format.block_bytes / own.format.size)
    pieces = (np.array_split(weight.read(), -(-own.rows // 1024)) for weight in (saved, own))
    for saved_rows, own_rows in zip(*pieces, strict=True):
        first, second = decode(saved.format, saved_rows), decode(own.format, own_rows)
        if (np.linalg.norm(first - second, axis=1) > error * np.linalg.norm(first, axis=1) + 1e-4).any():
            return False
    return True


def _read_as_model(adapter: AdapterFile, model: Model) -> NamedWeights:
    """The Bs, named and laid out as the model's matrices are."""
    family, origin = model.family, str(adapter.path)
    ups = {name: replace(pair.up, name=name) for name, pair in adapter.pairs.items()}
    own_keys = model.checkpoint.keys.values
    checkpoint: Checkpoint
    if adapter.architecture is None:
        if family.stores_transposed:  # which PEFT's Bs never are
            ups = {name: up if name == "lm_head.weight" else transposed(up) for name, up in ups.items()}
        kind = {"model_type": family.hub.names[0]} if family.hub else {}
        keys = Metadata(own_keys if isinstance(model.checkpoint, HubCheckpoint) else kind, origin)
        checkpoint, reader = _HubStandIn(origin, adapter.path, keys, ups), family.hub
    else:
        least = {f"{adapter.architecture}.block_count": len(model.config.layers)}
        keys = Metadata({**least, **own_keys, "general.architecture": adapter.architecture}, origin)
        checkpoint = _GgufStandIn(origin, (), keys, {}, on_disk=True, tensors=ups)
        family, reader = find_family(checkpoint)
    if reader is None or family.architecture != model.family.architecture:
        raise ModelError(f"{origin} is for the architecture {family.architecture}, not {model.family.architecture}")
    try:
        return reader.weights(checkpoint, model.config)  # type: ignore[arg-type]
    except ModelError as error:
        raise ModelError(f"{origin} cannot be applied to {model.name}: {error}") from None


@dataclass(frozen=True)
class _HubStandIn(HubCheckpoint):
    tensors: Mapping[str, Weight]

    def weights(self, wanted: Callable[[str], bool]) -> NamedWeights:
        return {name: weight for name, weight in self.tensors.items() if wanted(name)}

    def integers(self, wanted: Callable[[str], bool]) -> NamedWeights:
        return {}


@dataclass(frozen=True, kw_only=True)
class _GgufStandIn(GgufCheckpoint):
    tensors: Mapping[str, Weight]

    def weights(self, wanted: Callable[[str], bool]) -> NamedWeights:
        return {name: weight for name, weight in self.tensors.items() if wanted(name)}
