"""A conversation to a prompt, through the model's Jinja template."""

from canter.text.template.chat_template import ChatTemplate

__all__ = ["ChatTemplate"]
