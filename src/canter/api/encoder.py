"""From an open embedder or reranker and its load options to an `LLM`."""

from collections.abc import Mapping
from typing import Any

from canter.api.llm import LLM
from canter.api.preprocessor import Preprocessor
from canter.api.protocol import ModelInfo
from canter.engine.encoder import open_encoder
from canter.engine.settings import EngineSettings
from canter.errors import UnsupportedError
from canter.graph.outliers import with_outliers_spread
from canter.models import Model
from canter.models.encoding import read_encoding, trace_encoder
from canter.runtime import Plan
from canter.text.tokenizer import Tokenizer


def load_encoder(model: Model, options: Mapping[str, Any]) -> LLM:
    """The options for generating, such as a draft model, do not concern it."""
    for name in ("tensor_parallel", "adapters"):
        if options.get(name):
            raise UnsupportedError(f"{name} is not supported for a model that embeds or reranks")
    encoding, tokenizer = read_encoding(model), Tokenizer.open(model.text)
    settings = EngineSettings(
        context=options["context"] or encoding.context,
        context_may_shrink=options["context"] is None,
        device=options["device"],
        threads=options["threads"],
        cache_memory=options["cache_memory"],
        memory=options["memory"],
    )
    graph, quantize = trace_encoder(model, encoding, settings.context, tokenizer.token_id), options["quantize"]
    plan = Plan.of(with_outliers_spread(graph) if quantize else graph, quantize)
    encoder = open_encoder(plan, settings, last=encoding.pooling == "lasttoken")
    try:
        info = ModelInfo(
            name=model.name,
            architecture=model.family.architecture,
            parameters=model.parameters().total(),
            format=model.main_format(quantize),
            weight_bytes=encoder.weight_bytes,
            context=encoder.limits.context,
            vocabulary=encoder.limits.vocabulary,
            chat_template=None,
            reasons=False,
            fills_in_middle=False,
            task="rerank" if encoding.ranks else "embed",
            dimensions=encoder.width,
            passage_format=encoding.format,
        )
        return LLM(encoder, Preprocessor(encoder.limits, tokenizer, None, model.generation), info)
    except BaseException:
        encoder.close()
        raise
