"""`canter inspect`: what a model is, and whether it can run here."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from canter.api.options import FitOptions
from canter.cli.options import AsJson, ModelArgument
from canter.cli.terminal import print_table, size
from canter.errors import CanterError, ResourceError


def inspect(model: ModelArgument, fit: FitOptions, as_json: AsJson = False) -> None:
    """Show what a model is, and whether it can run here."""
    facts = _facts(model, fit)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    formats = (f"{name} {count / facts['parameters']:.1%}" for name, count in facts["formats"].items())
    state = f"{size(facts['token_bytes'])} a token, at most {size(facts['context_bytes'])} for a whole context"
    verdict = "yes, on {cores} cores ({target})" if facts["runs"] else "no: {reason}"
    print_table(
        {
            "Model": facts["name"],
            "Architecture": facts["architecture"],
            "Shape": "{layers} layers, width {width}, {heads} heads, {kv_heads} KV heads".format_map(facts),
            "Parameters": f"{facts['parameters']:,}",
            "Formats": ", ".join(formats),
            "Vocabulary": f"{facts['vocabulary']:,} tokens",
            "Context": f"{facts['context']:,} tokens",
            "Chat template": "yes" if facts["chat_template"] else "no",
            "Weights": f"{size(facts['weight_bytes'])} as {facts['format']}",
            "Each sequence": state,
            "Memory available": size(facts["available_bytes"]),
            "Runs here": verdict.format_map(facts),
        }
    )


def _facts(model: str, fit: Mapping[str, Any]) -> dict[str, Any]:
    from canter.api.loading import open_dialogue
    from canter.compiler import host_target
    from canter.devices.machine import available_memory, usable_cores
    from canter.models import open_model, trace
    from canter.runtime import Plan

    opened = open_model(model, progress=sys.stderr.isatty())
    config, formats = opened.config, opened.parameters()
    quantize, context = fit.get("quantize"), fit.get("context", config.context)
    needs = Plan.of(trace(opened, context), quantize).footprint
    available = fit.get("memory") or available_memory()
    target = template = reason = None
    try:
        _, template = open_dialogue(opened.text, None)
        target = host_target().name
        if needs.weight_bytes + needs.state_bytes > available:
            raise ResourceError("its weights need more memory than is available; try --quantize, or a smaller file")
    except CanterError as error:
        reason = str(error)
    return {
        "name": opened.name,
        "architecture": opened.family.architecture,
        "layers": len(config.layers),
        "width": config.width,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "parameters": formats.total(),
        "formats": dict(formats.most_common()),
        "format": opened.main_format(quantize),
        "vocabulary": config.vocabulary,
        "context": context,
        "chat_template": template is not None,
        "weight_bytes": needs.weight_bytes,
        "token_bytes": needs.token_bytes,
        "state_bytes": needs.state_bytes,
        "context_bytes": needs.state_bytes + needs.token_bytes * context,
        "available_bytes": available,
        "cores": usable_cores(),
        "target": target,
        "runs": reason is None,
        "reason": reason,
    }
