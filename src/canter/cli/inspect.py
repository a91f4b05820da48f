"""`canter inspect`: what a model is, and whether it can run here."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.api.options import FitOptions
from canter.cli.options import AsJson, ModelArgument
from canter.cli.terminal import print_table, size
from canter.errors import CanterError, ResourceError


def inspect(model: ModelArgument, fit: FitOptions, as_json: AsJson = False) -> None:
    """Show what a model is, and whether it can run here."""
    facts = facts_of(model, fit)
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
            "In memory": size(facts["resident_bytes"]),
            "On disk": _on_disk(facts),
            "Each sequence": state,
            "Memory available": size(facts["available_bytes"]),
            "Runs here": verdict.format_map(facts),
        }
    )


def _on_disk(facts: Mapping[str, Any]) -> str:
    parts = []
    if facts["table_bytes"]:
        parts.append(f"{size(facts['table_bytes'])} of tables, read a row at a time")
    if facts["disk_expert_bytes"]:
        parts.append(f"{size(facts['disk_expert_bytes'])} of experts, which get {size(facts['expert_room'])} of memory")
    if facts["copy_bytes"]:
        parts.append(f"each load writes a temporary copy of {size(facts['copy_bytes'])}")
    return "; ".join(parts) or "nothing"


def facts_of(model: str | Path, fit: Mapping[str, Any]) -> dict[str, Any]:
    from canter.api.loading import open_dialogue
    from canter.cache import bytes_for
    from canter.compiler import host_target
    from canter.devices.ledger import Demand, Ledger
    from canter.devices.machine import available_memory, usable_cores
    from canter.engine.residency import with_experts
    from canter.graph.batch import PAGE
    from canter.models import open_model, trace
    from canter.models.encoding import read_encoding, trace_encoder
    from canter.runtime import Plan
    from canter.runtime.experts import converted_bytes, expert_stages

    opened = open_model(model, progress=sys.stderr.isatty())
    config, formats = opened.config, opened.parameters()
    quantize, context = fit.get("quantize"), fit.get("context", config.context)
    if opened.generates:
        graph = trace(opened, context)
    else:
        encoding = read_encoding(opened)
        context = fit.get("context", encoding.context)
        graph = trace_encoder(opened, encoding, context, open_dialogue(opened.text, None)[0].token_id)
    plan = Plan.of(graph, quantize)
    needs, available = plan.footprint, fit.get("memory") or available_memory()
    least_cache = bytes_for(plan.state, fit.get("context", PAGE))
    demand = Demand(weight_bytes=needs.weight_bytes, least_cache_bytes=least_cache, device_bytes=fit.get("memory"))
    demand = with_experts(demand, plan, may_stay_on_disk=True)
    target = template = reason = room = None
    resident = needs.weight_bytes
    try:
        _, template = open_dialogue(opened.text, None)
        target = host_target().name
        account = Ledger().open(demand, available)
        resident, room = account.weight_bytes, account.expert_room
        if account.budget < least_cache:
            raise ResourceError("its weights leave too little memory for a sequence; try --quantize, or a smaller file")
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
        "weight_bytes": needs.weight_bytes + needs.table_bytes,
        "resident_bytes": resident,
        "table_bytes": needs.table_bytes,
        "disk_expert_bytes": 0 if room is None else demand.expert_bytes,
        "expert_room": room,
        "copy_bytes": 0 if room is None else converted_bytes(expert_stages(plan)),
        "token_bytes": needs.token_bytes,
        "state_bytes": needs.state_bytes,
        "context_bytes": needs.state_bytes + needs.token_bytes * context,
        "available_bytes": available,
        "cores": usable_cores(),
        "target": target,
        "runs": reason is None,
        "reason": reason,
    }
