"""One module for each family of models. `canter.models.family` finds them, so there is no list to keep."""
