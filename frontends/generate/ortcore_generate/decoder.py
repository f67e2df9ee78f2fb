"""Calling a decoder: what its inputs mean, and feeding it a sequence a part at a time."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortcore import NodeArg
from ortcore.errors import InvalidArgument, warn
from ortcore.frontend import Array, State, dtype_of
from ortcore_generate.folder import ModelFolder

_TOKENS, _LOGITS = "input_ids", "logits"
# A merged decoder has a branch for a prompt, and another for one token after it.
_BRANCH = "use_cache_branch"
# Models give logits for every position, so a prompt is read in parts whose logits take this much.
_LOGITS_BYTES = 64 * 2**20
_SHORTEST_PART, _LONGEST_PART = 16, 512


class Session(Protocol):
    """A local session, or a cluster's."""

    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def stateful(self, carry: Mapping[str, str]) -> State: ...


class _Part(NamedTuple):
    """The tokens from `start` up to `stop` are new to the model."""

    tokens: Sequence[int]
    start: int
    stop: int


_INPUTS: Mapping[str, Callable[[_Part], Any]] = {
    _TOKENS: lambda part: [part.tokens[part.start : part.stop]],
    "attention_mask": lambda part: np.ones((1, part.stop), np.int64),
    "position_ids": lambda part: np.arange(part.start, part.stop)[None],
    "cache_position": lambda part: np.arange(part.start, part.stop),
    _BRANCH: lambda part: [part.start > 0],
    "num_logits_to_keep": lambda part: 1,
    "logits_to_keep": lambda part: 1,
}


class Decoder:
    """Serves any number of sequences at once."""

    def __init__(self, session: Session, folder: ModelFolder, vocabulary_size: int) -> None:
        self.session = session
        inputs = {arg.name: arg for arg in session.get_inputs()}
        outputs = [arg.name for arg in session.get_outputs()]
        self.carry = {name: past for name in outputs if (past := _past_of(name, inputs))}
        pasts = [inputs.pop(name) for name in self.carry.values()]
        _check_interface(folder, inputs, outputs)
        self._types = {name: dtype_of(arg.type) for name, arg in inputs.items()}
        self._empty_cache = {arg.name: _empty(arg, *folder.cache_sizes()) for arg in pasts}
        self.long_rope_start = folder.long_rope_start()
        fitting = _LOGITS_BYTES // (np.float32().nbytes * vocabulary_size)
        takes_one = inputs[_TOKENS].shape[1:] == [1]
        self._first_length = 1 if takes_one else min(max(fitting, _SHORTEST_PART), _LONGEST_PART)
        self._later_length = 1 if _BRANCH in inputs else self._first_length
        if not self.carry:
            warn(
                f"{folder.model.name} has no key-value cache, so it reads the whole text again for "
                "each token. Export it with the task text-generation-with-past."
            )

    def next_part(self, tokens: Sequence[int], start: int) -> _Part:
        """The last token is a part of its own, so that no other position's logits are fetched."""
        if not self.carry:
            return _Part(tokens, 0, len(tokens))
        if not start and self.long_rope_start and len(tokens) > self.long_rope_start:
            return _Part(tokens, 0, self.long_rope_start + 1)
        length = self._later_length if start else self._first_length
        return _Part(tokens, start, max(min(start + length, len(tokens) - 1), start + 1))

    def feed(self, part: _Part) -> dict[str, Array]:
        feed = {name: np.asarray(_INPUTS[name](part), dtype) for name, dtype in self._types.items()}
        return feed if part.start else feed | self._empty_cache


class Context:
    """What the model has read of one sequence."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._state = decoder.session.stateful(decoder.carry)
        self._length = 0

    def next_logits(self, tokens: Sequence[int]) -> Array:
        """For the token after `tokens`, which continue those of the last call."""
        decoder = self._decoder
        if decoder.long_rope_start and self._length <= decoder.long_rope_start < len(tokens):
            self.rewind()  # The cache's keys were rotated by the short context's angles.
        while (part := decoder.next_part(tokens, self._length)).stop < len(tokens):
            self._state.advance(decoder.feed(part))
            self._length = part.stop
        (logits,) = self._state.run([_LOGITS], decoder.feed(part))
        self._length = part.stop
        return logits.reshape(-1, logits.shape[-1])[-1]

    def rewind(self) -> None:
        """Read all the tokens again at the next call."""
        self._length = 0

    def close(self) -> None:
        self._state.close()


def _past_of(output: str, inputs: Mapping[str, NodeArg]) -> str | None:
    """The input that an output such as `present.0.key` is carried to."""
    names = (output.replace("present", word, 1) for word in ("past_key_values", "past"))
    return next((name for name in names if name != output and name in inputs), None)


def _check_interface(
    folder: ModelFolder, inputs: Mapping[str, NodeArg], outputs: Sequence[str]
) -> None:
    if unknown := [name for name in inputs if name not in _INPUTS]:
        fault = f"it needs the input {unknown[0]!r}"
    elif _TOKENS not in inputs:
        fault = f"it has no input {_TOKENS!r}"
    elif _LOGITS not in outputs:
        fault = f"it has no output {_LOGITS!r}"
    else:
        return
    raise InvalidArgument(f"{folder.model} is not a decoder-only model of text: {fault}.")


def _empty(past: NodeArg, heads: int | None, head_size: int | None) -> Array:
    """A cache with no tokens, or a recurrent state of zeros."""
    shape: list[Any] = list(past.shape)
    free = [axis for axis in range(1, len(shape)) if not isinstance(shape[axis], int)]
    if free:
        named = (axis for axis in free if re.search("seq|len", str(shape[axis])))
        shape[next(named, len(shape) - 2 if len(shape) - 2 in free else free[0])] = 0
    usual = (1, heads, head_size, head_size) if len(shape) == 4 else (1, *[None] * len(shape))
    shape = [size if isinstance(size, int) else guess for size, guess in zip(shape, usual)]
    if None in shape or not shape:
        raise InvalidArgument(
            f"The input {past.name!r} has the shape {past.shape}, and neither config.json nor "
            "genai_config.json gives its sizes."
        )
    return np.zeros(shape, dtype_of(past.type))
