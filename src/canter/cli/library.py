"""`canter pull`, `list` and `rm`: the models on this machine."""

import json
import os
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.api.options import FitOptions
from canter.cli.inspect import facts_of
from canter.cli.terminal import harmless, note, size
from canter.errors import CanterError, RequestError

if TYPE_CHECKING:
    from canter.checkpoint import StoredModel

HubArgument = Annotated[str, Argument(help="A hub id such as owner/name, or owner/name:Q4_K_M for one GGUF.")]
_STORES = {"hub": "Hugging Face", "ollama": "Ollama"}


def pull(model: HubArgument) -> None:
    """Download a model and its draft head, or bring them up to date."""
    from canter.api import catalog

    print(harmless(str(catalog.pull(model, progress=sys.stderr.isatty()))))


def list_models(fit: FitOptions, as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """List the models in the Hugging Face cache and in Ollama's store."""
    from canter.checkpoint import stored_models

    models = [_described(model, fit) for model in stored_models()]
    if as_json:
        print(json.dumps(models, indent=2))
    elif models:
        _print_columns([("NAME", "SIZE", "STORE", "MODIFIED", "RUNS HERE"), *map(_row, models)])
    else:
        note("There are no models yet: `canter pull owner/name` fetches one.")


def rm(model: HubArgument, yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False) -> None:
    """Delete a model from the Hugging Face cache."""
    from canter.checkpoint import hub, ollama

    try:
        removal = hub.plan_removal(model)
    except CanterError:
        if ollama.find(model):
            raise RequestError(f"{model} is in Ollama's store, which Canter only reads: use `ollama rm`") from None
        if os.path.exists(model):
            raise RequestError(f"{model} is a path, and Canter deletes only from the Hugging Face cache") from None
        raise
    note(f"This deletes {', '.join(removal.models)} ({size(removal.size)}):")
    for path in removal.paths:
        note(f"  {path}")
    if not yes:
        print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise RequestError("nothing was deleted; --yes deletes without asking")
    removal.carry_out()
    print(harmless(f"Deleted {', '.join(removal.models)}"))


def _described(model: "StoredModel", fit: FitOptions) -> dict[str, Any]:
    try:
        reason = facts_of(model.path, fit)["reason"]
    except CanterError as error:
        reason = str(error)
    return {
        "name": model.name,
        "bytes": model.size,
        "store": model.store,
        "path": str(model.path),
        "modified": datetime.fromtimestamp(model.modified).astimezone().isoformat(timespec="seconds"),
        "runs": reason is None,
        "reason": reason,
    }


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    verdict = "yes" if model["runs"] else f"no: {model['reason']}"
    return model["name"], size(model["bytes"]), _STORES[model["store"]], model["modified"][:10], verdict


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(harmless("  ".join(map(str.ljust, row, widths))).replace("\n", " ").rstrip())
