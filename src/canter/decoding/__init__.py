"""A sequence, and what decides its next token: the sampler, and constraints such as grammars."""
