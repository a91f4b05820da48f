"""Drafters, which guess the tokens that a step then checks. They decide how many steps an answer takes."""
