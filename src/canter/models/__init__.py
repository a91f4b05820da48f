"""What a checkpoint means: its config, its weights and its forward function. Each family is a module of `families`."""

from canter.models.model import Model, open_model, trace

__all__ = ["Model", "open_model", "trace"]
