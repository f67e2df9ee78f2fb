"""Chat templates, in Jinja's sandbox, with the settings and functions that their authors expect."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ortcore.errors import InvalidArgument
from ortcore_generate.folder import ModelFolder


def render_chat(
    folder: ModelFolder, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str | None:
    """The conversation, up to where the model's answer begins. None if there is no template."""
    if (source := _source(folder)) is None:
        return None
    usual = {"add_generation_prompt": True, "tools": None, "documents": None}
    given = {**folder.special_tokens(), **usual, **variables, "messages": messages}
    try:
        return _compiled(source).render(given)
    except Exception as error:  # A template is a program, and may raise anything.
        reason = f"{type(error).__name__}: {error}"
        raise InvalidArgument(f"The chat template in {folder.path} failed: {reason}") from None


def _source(folder: ModelFolder) -> str | None:
    if path := folder.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8", errors="replace")
    key = "chat_template"
    entry = folder.tokenizer_config.get(key) or folder.read_json(f"{key}.json").get(key)
    if isinstance(entry, list):
        named = {item.get("name"): item.get("template") for item in entry if isinstance(item, dict)}
        entry = named.get("default")
    return entry if entry and isinstance(entry, str) else None


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own filter would escape HTML.
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
