"""One answer: the loop that chooses its tokens, and the iterator over its text."""

import contextlib
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Self

from ortcore.errors import StateLost, warn
from ortcore.frontend import Array
from ortcore_generate.decoder import Context, Decoder
from ortcore_generate.sampling import Sampler
from ortcore_generate.vocabulary import TextStream, Vocabulary

# How often the tokens are replayed for one new token, before a lost node is an error.
_MOST_REPLAYS = 3


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampler: Sampler
    max_tokens: int | None
    context_length: int | None


@dataclass
class _Progress:
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    # For choosing each token, an end token too.
    seconds: list[float] = field(default_factory=list)
    finish_reason: str | None = None


class Generation:
    """An iterator over the pieces of an answer. Its attributes tell of what it has given so far."""

    def __init__(self, request: Request, decoder: Decoder, vocabulary: Vocabulary) -> None:
        self.prompt_tokens = list(request.prompt)
        # Released when it ends, fails or is closed.
        self.resources = contextlib.ExitStack()
        context = self.resources.enter_context(contextlib.closing(Context(decoder)))
        self._progress = _Progress()
        # The generator has no reference to this object, so dropping this frees the cache at once.
        self._pieces = _pieces(request, context, vocabulary, self._progress)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            piece = next(self._pieces)
        except BaseException:  # StopIteration too.
            self.close()
            raise
        self._progress.pieces.append(piece)
        return piece

    @property
    def text(self) -> str:
        return "".join(self._progress.pieces)

    @property
    def tokens(self) -> list[int]:
        """The new ids, without the end token."""
        return list(self._progress.tokens)

    @property
    def finish_reason(self) -> str | None:
        """Once it has finished: "end_token", "max_tokens" or "context_length"."""
        return self._progress.finish_reason

    @property
    def prompt_seconds(self) -> float:
        """The time to the first token."""
        return sum(self._progress.seconds[:1])

    @property
    def tokens_per_second(self) -> float:
        """After the first token, if there are more, and without the caller's own time."""
        seconds = self._progress.seconds[1:] or self._progress.seconds
        return len(seconds) / sum(seconds) if any(seconds) else 0.0

    def close(self) -> None:
        """Stop early, and free the cache."""
        with self.resources:
            self._pieces.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pieces(
    request: Request, context: Context, vocabulary: Vocabulary, progress: _Progress
) -> Generator[str, None, None]:
    stream, tokens = TextStream(vocabulary), list(request.prompt)
    while not (reason := _limit_reached(request, len(tokens))):
        start = time.perf_counter()
        token = request.sampler(_next_logits(context, tokens))
        is_end = token in vocabulary.end_ids
        piece = "" if is_end else stream.add(token)
        progress.seconds.append(time.perf_counter() - start)
        if is_end:
            break
        tokens.append(token)
        progress.tokens.append(token)
        if piece:
            yield piece
    progress.finish_reason = reason or "end_token"
    if piece := stream.rest():
        yield piece
    if reason == "context_length":
        warn(f"The text is cut off: it fills the model's context of {len(tokens)} tokens.")


def _limit_reached(request: Request, length: int) -> str | None:
    if length - len(request.prompt) == request.max_tokens:
        return "max_tokens"
    return "context_length" if length == request.context_length else None


def _next_logits(context: Context, tokens: Sequence[int]) -> Array:
    for _ in range(_MOST_REPLAYS):
        try:
            return context.next_logits(tokens)
        except StateLost:
            context.rewind()
    return context.next_logits(tokens)
