"""A model's folder, as optimum, onnxruntime-genai's builder or a model hub lays it out."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ortcore.errors import InvalidArgument, NoSuchFile

_GENAI = "genai_config.json"
# The unquantized variant's names, the best first. A quantized one is used only if it is alone.
_USUAL_NAMES = "model", "decoder_model_merged", "decoder_with_past_model", "decoder_model"
# How far below the folder a model is looked for.
_PATTERNS = "*.onnx", "*/*.onnx", "*/*/*.onnx"
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx"
# A tokenizer without a limit gives an enormous one.
_NO_LIMIT = 10**9
# The builder leaves these models' original context out of its config.
_ORIGINAL_CONTEXTS = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}


class ModelFolder:
    """
    Args:
        path: the folder, or the .onnx file of one variant in it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Not resolved: a hub's cache keeps each file as a link to a blob.
        given = Path(os.path.abspath(path))
        if not given.exists():
            raise NoSuchFile(f"There is no folder {str(path)!r}. Models are not downloaded.")
        self.model = _find_model(given) if given.is_dir() else given
        top = given if given.is_dir() else given.parent
        top = top.parent if top.name == "onnx" else top
        self._places = [place for place in self.model.parents if place.is_relative_to(top)]
        self.path = top
        self._genai = _section(self.read_json(_GENAI), "model")
        config = self.read_json("config.json")
        self._config = {**config, **_section(config, "text_config")}
        self.tokenizer_config = self.read_json("tokenizer_config.json")

    def find(self, name: str) -> Path | None:
        """The file of that name that is nearest to the model."""
        return next((place / name for place in self._places if (place / name).is_file()), None)

    def read_json(self, name: str) -> Mapping[str, Any]:
        """Empty if the file is missing."""
        return _read_json(path) if (path := self.find(name)) else {}

    def special_tokens(self) -> dict[str, Any]:
        """Such as `bos_token`, as text."""
        entries = {**self.read_json("special_tokens_map.json"), **self.tokenizer_config}
        tokens = {name: _spelling(entry) for name, entry in entries.items()}
        return {n: token for n, token in tokens.items() if token and n.endswith("_token")}

    def end_ids(self) -> set[int]:
        """Those of the settings for generation, or else of the model's config."""
        for_generation = self._genai, self.read_json("generation_config.json")
        return set().union(*map(self._end_ids, for_generation)) or self._end_ids(self._config)

    def _end_ids(self, config: Mapping[str, Any]) -> set[int]:
        entry = config.get("eos_token_id")
        ids = entry if isinstance(entry, list) else [] if entry is None else [entry]
        if not all(type(token) is int for token in ids):
            raise InvalidArgument(f"eos_token_id in {self.path} is {entry!r}, which is not ids.")
        return set(ids)

    def context_length(self) -> int | None:
        """The most tokens that the model can attend to, if the folder says."""
        return _first_size(
            self._genai.get("context_length"),
            *map(self._config.get, _CONTEXT_KEYS),
            self.tokenizer_config.get("model_max_length"),
        )

    def long_rope_start(self) -> int | None:
        """The length above which a LongRoPE model rotates all positions by other angles."""
        rope = _section(self._config, "rope_scaling") or _section(self._config, "rope_parameters")
        if "long_factor" in rope:
            key = "original_max_position_embeddings"
            return _first_size(self._config.get(key), rope.get(key))
        return _ORIGINAL_CONTEXTS.get(str(self._genai.get("type")))

    def cache_sizes(self) -> tuple[int | None, int | None]:
        """The number of key-value heads, and the size of each."""
        config = {**self._config, **_section(self._genai, "decoder")}
        heads = _first_size(config.get("num_attention_heads"), config.get("n_head"))
        width = _first_size(config.get("hidden_size"), config.get("n_embd"))
        size = width // heads if width and heads else None
        return (
            _first_size(config.get("num_key_value_heads"), heads),
            _first_size(config.get("head_size"), config.get("head_dim"), size),
        )


def _find_model(folder: Path) -> Path:
    found = [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]
    for path in _preferred(folder):
        if path in found:
            return path
    if len(found) == 1:
        return found[0]
    if not found:
        raise NoSuchFile(
            f"{folder} has no .onnx file. Export the model with optimum or with "
            "onnxruntime-genai's builder."
        )
    names = ", ".join(path.relative_to(folder).as_posix() for path in found)
    raise InvalidArgument(f"{folder} has several models. Give the path of one: {names}.")


def _preferred(folder: Path) -> Iterator[Path]:
    if (folder / _GENAI).is_file():
        decoder = _section(_section(_read_json(folder / _GENAI), "model"), "decoder")
        yield folder / str(decoder.get("filename"))
    for place in (folder, folder / "onnx"):
        yield from (place / f"{name}.onnx" for name in _USUAL_NAMES)


def _read_json(path: Path) -> Mapping[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidArgument(f"{path} is not JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold a JSON object.")
    return content


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}


def _first_size(*candidates: Any) -> int | None:
    return next((size for size in candidates if type(size) is int and 0 < size < _NO_LIMIT), None)


def _spelling(entry: Any) -> str | None:
    """A special token is given as its text, or as an object that has it."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None
