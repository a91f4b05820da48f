"""llama.cpp's own routes, which editors' plug-ins use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from canter.api.protocol import Backend, Chunk, Completion, Request
from canter.errors import RequestError
from canter.server import sizes
from canter.server.bodies import Body, Ids, Many, Names, Object, Unsupported
from canter.server.dialects.chat import ChatBody
from canter.server.failures import Failure
from canter.server.options import GenerationBody, ModelBody, NamingBody, range_of
from canter.server.routes import BodyRoute, JsonRoute, served
from canter.server.service import Service
from canter.server.writers import Writer

_HINTS = ("samplers", "t_max_predict_ms")  # editors send these with every gap, and take any answer


class NativeBody(GenerationBody):
    n_probs: Annotated[int, range_of("logprobs")] = 0
    return_tokens: bool = False

    unsupported: ClassVar[Unsupported] = {
        **{name: harmless for name, harmless in GenerationBody.unsupported.items() if name != "n_probs"},
        "image_data": (),
        "n": (1,),
    }

    @field_validator("logit_bias", mode="before", check_fields=False)
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        """A bias of `false` bans its token."""
        if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            return {str(token): -1e12 if bias is False else bias for token, bias in given}
        return given

    def alternatives(self) -> int | None:
        return self.n_probs or super().alternatives()

    def kept(self, text: str) -> str:
        """The part of a whole answer that is wanted."""
        return text


class PromptBody(NativeBody):
    prompt: str | Ids


class OtherFile(Body):
    name: str = Field(default="other", alias="filename")
    text: str


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: Many[OtherFile] = Field(default_factory=list)
    prompt: str = ""  # the cursor's own line, up to the gap
    n_indent: Annotated[int, Field(ge=0, lt=2**16)] = 0

    names: ClassVar[Names] = {"suffix": "input_suffix"}
    unsupported: ClassVar[Unsupported] = {
        name: harmless for name, harmless in NativeBody.unsupported.items() if name not in (*_HINTS, "n_indent")
    }

    def kept(self, text: str) -> str:
        """It ends before the first new line that is indented less than the gap's."""
        shallow = self.n_indent and re.search(rf"\n[ \t]{{0,{self.n_indent - 1}}}(?=\S)", text)
        return text[: shallow.end()] if shallow else text


class NativeWriter(Writer):
    def __init__(self, backend: Backend, body: NativeBody) -> None:
        super().__init__(backend, body)
        self._body = body

    def add(self, chunk: Chunk) -> Iterator[Object]:
        if chunk.text or chunk.tokens:
            yield self._piece(chunk)
        if chunk.finish_reason:
            yield self._piece(Chunk()) | self._ending(chunk)

    def fail(self, failure: Failure) -> Iterable[Object]:
        return [failure.for_openai()]

    def whole(self, samples: Sequence[Chunk]) -> Object:
        [sample] = samples
        reply = self._piece(sample) | self._ending(sample) | {"content": self._body.kept(sample.text)}
        return reply if self._body.return_tokens else reply | {"tokens": []}

    def _piece(self, chunk: Chunk) -> Object:
        piece: Object = {
            "index": 0,
            "content": chunk.text,
            "tokens": [token.id for token in chunk.tokens],
            "stop": False,
        }
        if self._body.alternatives() is not None:
            piece["completion_probabilities"] = self.logprobs(chunk.tokens)
        return piece

    def _ending(self, chunk: Chunk) -> Object:
        usage = chunk.usage
        assert usage
        return {
            "stop": True,
            "model": self.model,
            "stop_type": "limit" if chunk.finish_reason == "length" else "word" if chunk.stop else "eos",
            "stopping_word": chunk.stop or "",
            "truncated": False,
            "tokens_predicted": usage.completion_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "generation_settings": {"n_ctx": self.backend.info.context},
            "timings": {"cache_n": usage.cached_tokens}
            | _timing("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds)
            | _timing("predicted", usage.completion_tokens, usage.completion_seconds),
        }


def _timing(phase: str, tokens: int, seconds: float) -> Object:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": seconds * 1e3,
        f"{phase}_per_token_ms": seconds * 1e3 / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


async def completion(body: PromptBody, service: Service) -> Response:
    request = Request(Completion(body.prompt), body.to_options())
    return service.answer(body, [request], NativeWriter(service.backend, body))


async def infill(body: InfillBody, service: Service) -> Response:
    if body.n_indent and body.stream:
        raise RequestError("n_indent cannot be used with stream", "n_indent")
    files = [(file.name, file.text) for file in body.input_extra]
    gap = Completion(body.input_prefix + body.prompt, body.input_suffix, files=files)
    return service.answer(body, [Request(gap, body.to_options())], NativeWriter(service.backend, body))


async def apply_template(body: ChatBody, service: Service) -> Response:
    """As in llama.cpp, the text leaves out the BOS that `/completion` will add."""
    backend, chat = service.backend, service.settings.with_system(body.to_request().input)

    def render() -> str:
        tokens, leading = list(backend.prepare(Request(chat)).prompt), backend.tokenize("", add_special=True)
        return backend.detokenize(tokens[len(leading) :] if tokens[: len(leading)] == leading else tokens)

    prompt = await service.tokenizing.run(render)
    return service.long_reply({"prompt": prompt}, len(prompt) * sizes.BODY_BYTE)


async def props(request: HttpRequest) -> Response:
    commons, name = served(request), request.query_params.get("model", "")
    library, build = commons.library, {"build_info": f"canter {version('canter')}"}
    if not (name or library.default):
        return JSONResponse({"role": "router", "models_autoload": True} | build)
    model = await library.find(name)
    info = await library.describe(model, dialogue=True)
    facts = {
        "default_generation_settings": {"n_ctx": info.context, "params": {}},
        "total_slots": commons.settings.max_queue,
        "model_alias": model.name,
        "model_path": model.name,  # the server's paths are its own business
        "chat_template": info.chat_template or "",
        "modalities": {"vision": False, "audio": False},
        "is_sleeping": model.backend is None,
    }
    return JSONResponse(facts | build)


async def load(body: ModelBody, service: Service) -> Response:
    return JSONResponse({"success": True})


async def unload(body: NamingBody, request: HttpRequest) -> Response:
    library = served(request).library
    await library.unload(await library.find(body.model))
    return JSONResponse({"success": True})


ROUTES = [
    JsonRoute("/completion", PromptBody, completion),
    JsonRoute("/infill", InfillBody, infill),
    JsonRoute("/apply-template", ChatBody, apply_template),
    Route("/props", props),
    JsonRoute("/models/load", ModelBody, load),
    BodyRoute("/models/unload", NamingBody, unload),
]
