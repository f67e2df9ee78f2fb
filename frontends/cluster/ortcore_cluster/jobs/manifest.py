"""What makes a job the same job: everything that can change a result."""

import json
from collections.abc import Mapping
from typing import Any

from ortcore.frontend import CPU, digest
from ortcore_cluster.jobs.compute.plan import Plan
from ortcore_cluster.spec import SessionSpec
from ortcore_cluster.user_code import fingerprint

VERSION = 2
# Version 1 lacks `placement`, partition keys, and all options but these. Its folders resume.
_FIRST_VERSION_SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson", ".npy", ".npz")
_CODE = ("custom operators", "provider classes")


def describe_job(spec: SessionSpec, plan: Plan, encoding: str | None) -> dict[str, Any]:
    """Without its input. The batch size counts, as dynamic quantization looks across rows."""
    recipe, settings, tokenizer = plan.recipe, spec.settings, plan.feeds.tokenizer
    providers = [
        [request.name, {key: str(value) for key, value in request.options.items()}]
        for request in spec.requests
    ]
    if providers[-1:] == [[CPU, {}]] and not settings.strict:  # It is implied.
        providers.pop()
    options = {
        "providers": providers,
        "batch size": plan.batch_size,
        "session config": dict(settings.config),
        "custom operators": {
            f"{op.domain}.{op.op_type}": fingerprint(op.function) for op in settings.operators
        },
        "provider classes": {r.name: fingerprint(r.kind) for r in spec.requests if r.kind},
        "bind": dict(recipe.bind),
        "outputs": recipe.outputs,
        "keep": sorted(recipe.keep),
        "text": recipe.text,
        "tokenizer": tokenizer and tokenizer.digest,
        "max length": tokenizer and tokenizer.max_length,
        "pool": recipe.pool,
        "normalize": recipe.normalize,
        "before": recipe.before and recipe.before.digest,
        "after": recipe.after and recipe.after.digest,
        "encoding": encoding,
    }
    job = {
        "version": VERSION,
        "model": {"path": spec.model.path, "digest": digest(spec.model.graph)},
        "options": {key: value for key, value in options.items() if value},
    }
    return json.loads(json.dumps(job, default=str))


def is_first_version(manifest: Mapping[str, Any] | None) -> bool:
    return manifest is not None and manifest["version"] == 1


def first_version_reads(name: str) -> bool:
    """It passed over the other files in a folder."""
    return name.lower().endswith(_FIRST_VERSION_SUFFIXES)


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """Why a folder with the `old` manifest is not the `new` job's. That may lack its input yet."""
    if old["version"] not in (1, VERSION):
        return f"has a manifest of version {old['version']}, and this ortcore reads up to {VERSION}"
    if old["model"]["digest"] != new["model"]["digest"]:
        return f"belongs to a job with a different model ({old['model']['path'] or 'from bytes'})"
    for key in {**old["options"], **new["options"]}:
        before, now = (job["options"].get(key) or None for job in (old, new))
        if before != now and not (is_first_version(old) and key in _CODE):
            return f"belongs to a job with different options: {key} was {before} and is now {now}"
    return _input_difference(old["inputs"], new["inputs"]) if "inputs" in new else None


def _input_difference(then: list[dict[str, Any]], now: list[dict[str, Any]]) -> str | None:
    for before, after in zip(then, now):
        if any(
            before.get(key, after[key]) != after[key] for key in ("digest", "rows", "partition")
        ):
            return (
                f"belongs to a job with different input: {after['path']!r} does not hold what "
                f"{before['path']!r} held"
            )
    if len(then) != len(now):
        return f"belongs to a job with different input: {len(then)} files then, {len(now)} now"
    return None
