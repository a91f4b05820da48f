"""How each family of byte-level BPE cuts text into words. A GGUF holds only a name for it."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts up what the one before it left
    whole_words: bool = False  # a word that is in the vocabulary is one token, even if no merges reach it
    adds_bos: bool = False  # where the file does not say
    nfc: bool = False  # accents are composed first (Unicode's NFC), where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, *, ending: str = "", only: str = "", after_signs: str = r"\r\n/") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?", only=r"&&[^\p{Han}]", after_signs=r"\r\n")
_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have case, less the blocks that this model's own list leaves out.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{ab6f}"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+",
    r"(?<!\s)\s++\z",  # plain \s+$ takes quadratic time
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 lfm2": PreTokenizer((_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    # smaug-bpe is Llama 3's tokenizer with no BOS, as SmolLM3 has it.
    "smaug-bpe glm4 glm5 chatglm-bpe": PreTokenizer((_gpt4(_THREE_DIGITS),), whole_words=True),
    "dbrx": PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_gpt4(_DIGIT),), nfc=True),
    "stablelm2 hunyuan megrez": PreTokenizer((_gpt4(_DIGIT),)),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-2 phi-2 exaone4 mellum granite-docling": PreTokenizer((_GPT2,)),
    "olmo mpt": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer((_by_case(_THREE_DIGITS, ending=f"{_CONTRACTION}?"),), whole_words=True),
    "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),  # Moonlight's too
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()}

# Older files name no pre-tokenizer, and Ollama's converter writes "default" for all but a few.
_BY_ARCHITECTURE = {
    "qwen35": "qwen35",
    "qwen4": "qwen35",
    "qwen": "qwen2",
    "smollm3": "smaug-bpe",
    "lfm": "lfm2",
    "glm4": "glm4",
    "olmo": "olmo",
    "mistral3": "tekken",
    "gpt2": "gpt-2",
    "gptoss": "gpt-4o",
    "gpt-oss": "gpt-4o",
    "muse-glimmer": "llama4",
}
_BY_TOKEN = {  # for the architectures that many families share
    "<|begin_of_text|>": "llama3",
    "<|eot_id|>": "llama3",
    "[INST]": "tekken",
    "[gMASK]": "glm4",
    "<|im_middle|>": "kimi-k2",
    "<|im_sep|>": "dbrx",  # Phi-4
    "<|/tool_call|>": "gpt-4o",  # Phi-4-mini
    "<jupyter_start>": "starcoder",  # SmolLM and SmolLM2 too
    "<｜▁pad▁｜>": "deepseek-v3",
    "<|EOT|>": "deepseek-coder",
    "<｜begin▁of▁sentence｜>": "deepseek-llm",
}


def recognize(architecture: str, pieces: Container[str]) -> str | None:
    """The pre-tokenizer of a file that does not name its own."""
    names = [name for start, name in _BY_ARCHITECTURE.items() if architecture.startswith(start)]
    names += [name for token, name in _BY_TOKEN.items() if token in pieces]
    return names[0] if names else None
