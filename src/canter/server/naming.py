"""Which of the models on offer a client's name means. It is only ever compared, and never opened."""

from collections.abc import Sequence
from reprlib import Repr

from canter.api.catalog import ModelOffer
from canter.checkpoint.hub.names import HUB_ID, matching_ggufs
from canter.server.failures import Failure

_LONGEST_NAME = 1024
_MOST_LISTED = 20
_brief = Repr()
_brief.maxstring = 200


def choose(name: str, offers: Sequence[ModelOffer]) -> ModelOffer | None:
    """The first of these rules that picks just one."""
    if len(name) > _LONGEST_NAME:
        return None
    plain = _plain(name)
    rules = (
        [offer for offer in offers if offer.name == name or not name],
        [offer for offer in offers if _plain(offer.name) == plain],
        [offer for offer in offers if _is_gguf_of(plain, offer)],
    )
    return next((chosen[0] for chosen in rules if len(chosen) == 1), None)


def not_offered(name: str, names: Sequence[str]) -> Failure:
    listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
    offered = f"this server has {listed or 'none'}".encode(errors="replace").decode()
    if not name:
        return Failure(400, f"a model must be named: {offered}", "model")
    return Failure(404, f"model {_brief.repr(name)} not found: {offered}", "model", "model_not_found")


def _plain(name: str) -> str:
    """Ollama's clients add `:latest`, and put the hub's address before its ids."""
    name = name.lower().removesuffix(":latest")
    named = HUB_ID.fullmatch(name)
    return named["id"] if named else name


def _is_gguf_of(name: str, offer: ModelOffer) -> bool:
    """As on the command line, a tag is any word of a file's name, and a repository's only file needs none."""
    repository, _, tag = name.partition(":")
    if not (offer.stored and offer.stored.store == "hub" and _plain(offer.name).partition(":")[0] == repository):
        return False
    return bool(matching_ggufs([offer.stored.path.name.lower()], tag or None))
