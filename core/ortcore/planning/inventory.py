"""What this machine's plugins offer, and why any is missing."""

from typing import Any

from ortcore.contract.options import options_as_strings
from ortcore.contract.provider import Provider
from ortcore.planning.discovery import catalog, why_unavailable
from ortcore.planning.selection import CPU, volunteers


def local_inventory() -> dict[str, Any]:
    """JSON-ready: `providers`, the `cpu_chain` behind CPUExecutionProvider, and plugin trouble."""
    found = catalog()
    providers = [_describe(kind, found.plugins[name]) for name, kind in found.providers.items()]
    usable = {entry["name"] for entry in providers if entry["available"]}
    chain = [kind.name for kind in volunteers() if kind.name in usable][:1]
    chain.append(found.last_resort.name)
    cpu = {"name": CPU, "plugin": None, "available": True, "reason": None, "note": None}
    return {
        "providers": [*providers, {**cpu, "details": {"chain": chain}, "options": {}}],
        "cpu_chain": chain,
        "failed_plugins": dict(found.failures),
        "disabled_plugins": list(found.disabled),
    }


def _describe(kind: type[Provider], plugin: str) -> dict[str, Any]:
    reason, note, details, options = why_unavailable(kind), None, {}, {}
    try:
        options = options_as_strings(kind.Options())
        if not reason:
            note, details = kind.unlisted(), dict(kind.details())
    except Exception as error:
        reason = f"asking it for details failed with {type(error).__name__}: {error}"
    return {
        "name": kind.name,
        "plugin": plugin,
        "available": not reason,
        "reason": reason,
        "note": note,
        "details": details,
        "options": options,
    }
