"""Text to token ids and back, with a vocabulary from a Hugging Face folder or a GGUF file."""

from canter.text.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
