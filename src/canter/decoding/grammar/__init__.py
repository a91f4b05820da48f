"""Constrained answers, through llguidance."""

from canter.decoding.grammar.compiler import Grammars

__all__ = ["Grammars"]
