"""Which of a repository's files a model's name means."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from canter.checkpoint.gguf_file import model_name, part_names
from canter.errors import ModelError

_SITE = r"(?:https://)?(?:huggingface|hf)\.co/"  # as a browser has it, or a model card's command for Ollama
HUB_ID = re.compile(rf"(?:{_SITE})?(?P<id>(?P<repository>\w[\w.-]{{,95}}/\w[\w.-]{{,95}})(?::(?P<tag>.+))?)", re.ASCII)

TOKENIZERS = ("tokenizer.json", "tiktoken.model")
TEMPLATE = "chat_template.jinja"
MODULES = "modules.json"  # what sentence-transformers does with a model's output
_MODULE_FILE = re.compile(
    r"(?:sentence_bert_config|config_sentence_transformers)\.json|\d+_\w+/(?:config\.json|model\.safetensors)"
)
# Fetched before the tokenizer, so that a download which got as far as that has them all.
TEXT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    TEMPLATE,
)

FORMAT_NAME = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*)$", re.IGNORECASE)
_DRAFT = "(?:mtp|dflash|eagle3|dspark)"
_SIDECAR = re.compile(rf"mmproj|imatrix\.gguf|(?:^|/){_DRAFT}-[^/]*$", re.IGNORECASE)
_MENTIONS_DRAFT = re.compile(rf"(?:^|[-_./]){_DRAFT}[-_./]", re.IGNORECASE)


def module_files(files: Collection[str]) -> list[str]:
    """An embedder's settings and last layers. Their list comes last, so that a folder which has it has them all."""
    return [*sorted(filter(_MODULE_FILE.fullmatch, files)), MODULES] if MODULES in files else []


def hub_id(name: str) -> tuple[str, str | None]:
    """Its repository and its tag. Ollama's clients add `latest` where there is none."""
    named = HUB_ID.fullmatch(name)
    if not named or "--" in named["repository"]:  # the cache writes a slash so
        raise ModelError(f"{name} is not a hub id such as owner/name")
    return named["repository"], None if named["tag"] == "latest" else named["tag"]


def choose_gguf(repository: str, files: Collection[str], tag: str | None) -> str:
    """The first file of the one model that `tag` picks."""
    chosen = matching_ggufs(files, tag)
    if len(chosen) == 1:
        return chosen[0]
    choices = chosen or matching_ggufs(files, None)
    if not choices and (sidecars := sorted(name for name in files if name.endswith(".gguf"))):
        listed = ", ".join(sidecars)
        raise ModelError(f"{repository} has no whole model; name a file, as in {repository}:{sidecars[0]}: {listed}")
    if not choices:
        raise ModelError(f"{repository} has no GGUF files; name it without :{tag}")
    tags = [shortest_tag(name, files) for name in choices]
    problem = "has several GGUF files" if chosen else f"has no GGUF file for {tag}"
    raise ModelError(f"{repository} {problem}; add one of these, as in {repository}:{tags[0]}: {', '.join(tags)}")


def matching_ggufs(files: Collection[str], tag: str | None) -> list[str]:
    """The models, each by its first file, that have `tag` as their name or as a whole word of it."""
    firsts = sorted(name for name in files if name.endswith(".gguf") and part_names(name)[0] == name)
    if tag in firsts:
        return [tag]
    models = [name for name in firsts if not _SIDECAR.search(name)]
    if tag is not None:
        # An underscore starts a word, except inside the name of a format: K_M is no word of Q4_K_M.
        word = re.compile(rf"(^|[-./]|(?<![QqKk\d])_){re.escape(tag)}[-./]", re.IGNORECASE)
        models = [name for name in models if word.search(name)]
    # Later in a name, "MTP" may mean a draft head, or a model that has one. Beside a plain name it is not the model.
    models = [name for name in models if not _MENTIONS_DRAFT.search(name)] or models
    return _without_split_copies(models)


def _without_split_copies(models: list[str]) -> list[str]:
    whole = {PurePosixPath(name).name for name in models}
    copies = [name for name in models if len(part_names(name)) > 1 and _unsplit(name) in whole]
    return [name for name in models if name not in copies]


def _unsplit(name: str) -> str:
    return model_name(PurePosixPath(name).name) + ".gguf"


def shortest_tag(name: str, files: Collection[str]) -> str:
    found = FORMAT_NAME.search(model_name(name))
    return found[0] if found and matching_ggufs(files, found[0]) == [name] else name
