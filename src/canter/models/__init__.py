"""What a checkpoint means: its config, its weights and its forward function. Each family is a module of `families`."""

from canter.models.heads.head import Head
from canter.models.heads.opening import open_draft, own_head
from canter.models.model import Model, open_model, trace

__all__ = ["Head", "Model", "open_draft", "open_model", "own_head", "trace"]
