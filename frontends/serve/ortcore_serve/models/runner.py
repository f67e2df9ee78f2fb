"""One model's session, here or on a cluster, and whether requests may share a call of it."""

import os
import time
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ortcore
import ortcore.cluster
from ortcore.errors import Fail
from ortcore.frontend import Array, make_context, prepare, read_arguments
from ortcore_serve.errors import TooLarge
from ortcore_serve.independence.facts import NotProven
from ortcore_serve.independence.proof import Independence, prove_independence
from ortcore_serve.models.signature import Signature
from ortcore_serve.options import ServerOptions

# The providers that promise a row the same bits in any batch.
_BATCH_INVARIANT = {"NativeExecutionProvider"}
_MAX_LOCAL_CALLS = 4
# A part's time stands in for its memory, which is not known: parts grow while they are short.
_FIRST_PART_BYTES, _SHORT_PART_SECONDS = 64 * 1024, 0.1


class Runner:
    """Its methods block, and all but `close` may be called from several threads."""

    def __init__(self, path: Path, options: ServerOptions) -> None:
        stamp = _stamp(path)
        self.signature, self._proof, self.why_not_batched = _inspect(path, options)
        self.is_remote = options.address is not None
        self._session = _open(path, options)
        try:
            if _stamp(path) != stamp:  # What was proved might not hold for the session's model.
                raise Fail(f"{str(path)!r} changed while it was loading.")
            inexact = {p.provider for p in self._session.explain().partitions} - _BATCH_INVARIANT
        except BaseException:
            self.close()
            raise
        self._is_exact, self._max_output_bytes = not inexact, options.max_response_bytes
        # A proven model has no size or loop that depends on values, so shapes decide its time.
        self.is_predictable = not (self.why_not_batched or inexact or self.is_remote)
        if options.max_batch_size == 1:
            self.why_not_batched = "--max-batch-size is 1"
        elif inexact and not (options.inexact_batching or self.why_not_batched):
            self.why_not_batched = f"on {min(inexact)} a row's last digits may depend on its batch"

    def rows_and_key(self, feed: Mapping[str, Array]) -> tuple[int, Hashable]:
        """Feeds with equal keys, other than None, can share a call. Nothing is ever padded."""
        if self._proof is None:
            return 1, None
        counts = {len(array) if array.ndim and array.size else 0 for array in feed.values()}
        if len(counts) != 1 or 0 in counts:
            return 1, None
        for axes in self._proof.equal_axes:
            if len({feed[name].shape[axis : axis + 1] for name, axis in axes}) != 1:
                return 1, None
        if self.why_not_batched:
            return counts.pop(), None
        return counts.pop(), frozenset([(name, array.shape[1:]) for name, array in feed.items()])

    def health(self) -> tuple[int, str]:
        """How many calls to make at once. If that is 0, why the model cannot run."""
        if self.is_remote:
            try:
                return self._session.capacity(), ""
            except Exception as error:
                return 0, f"{type(error).__name__}: {error}"
        if self.why_not_batched:
            return min(max(os.cpu_count() or 0, 2), _MAX_LOCAL_CALLS), ""
        return 1, ""  # A batch has all the cores to itself, and the next one gathers meanwhile.

    def run(
        self, feeds: Sequence[Mapping[str, Array]], run_options: ortcore.RunOptions | None
    ) -> list[dict[str, Array]]:
        """Each feed's outputs, from one call. The feeds may differ only in their first axis."""
        if len(feeds) == 1 or self._proof is None:
            return [self._run_alone(feed, run_options) for feed in feeds]
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        counts = [len(next(iter(feed.values()))) for feed in feeds]
        outputs = self._call(joined, run_options)
        axes = self._proof.output_axes
        parts = [_split(array, axes[name], counts) for name, array in outputs.items()]
        return [dict(zip(outputs, own)) for own in zip(*parts)]

    def _run_alone(
        self, feed: Mapping[str, Array], run_options: ortcore.RunOptions | None
    ) -> dict[str, Array]:
        """A request of many rows runs in parts, which bounds the memory that the model takes."""
        size = sum(array.nbytes for array in feed.values())
        if size <= _FIRST_PART_BYTES or not (self._proof and self._is_exact):
            return self._call(feed, run_options)
        rows, key = self.rows_and_key(feed)
        if rows == 1 or key is None:
            return self._call(feed, run_options)
        parts, done, output_bytes = [], 0, 0
        step = max(rows * _FIRST_PART_BYTES // size, 1)
        while done < rows:
            began = time.perf_counter()
            parts.append(
                self._call({n: a[done : done + step] for n, a in feed.items()}, run_options)
            )
            done = min(done + step, rows)
            output_bytes += sum(array.nbytes for array in parts[-1].values())
            if output_bytes * rows > self._max_output_bytes * done:
                raise TooLarge(f"The outputs would take more than {self._max_output_bytes} bytes.")
            if time.perf_counter() - began < _SHORT_PART_SECONDS:
                step *= 4
        axes = self._proof.output_axes
        return {name: _join([part[name] for part in parts], axes[name]) for name in parts[0]}

    def _call(
        self, feed: Mapping[str, Array], run_options: ortcore.RunOptions | None
    ) -> dict[str, Array]:
        specs = self.signature.outputs
        extra = () if self.is_remote else (run_options,)
        values = self._session.run(list(specs), feed, *extra)
        return {name: spec.tensor(value) for (name, spec), value in zip(specs.items(), values)}

    def close(self) -> None:
        session, self._session = self._session, None
        if self.is_remote:
            session.close()


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inspect(path: Path, options: ServerOptions) -> tuple[Signature, Independence | None, str]:
    """The signature, and a proof that rows are independent or else why there is none."""
    loaded, _, settings = read_arguments(path, options.providers, options.session_options)
    model = prepare(loaded, settings, make_context(settings, loaded))
    signature = Signature(model)
    try:
        return signature, prove_independence(model), ""
    except NotProven as reason:
        return signature, None, str(reason)


def _open(path: Path, options: ServerOptions) -> Any:
    if options.address is None:
        return ortcore.InferenceSession(path, options.session_options, options.providers)
    return ortcore.cluster.InferenceSession(
        path,
        options.providers,
        options.address,
        sess_options=options.session_options,
        cluster_options=ortcore.cluster.ClusterOptions(**options.cluster_options),
    )


def _join(parts: Sequence[Array], axis: int | None) -> Array:
    return parts[0] if axis is None else np.concatenate(parts, axis)


def _split(array: Array, axis: int | None, counts: Sequence[int]) -> list[Array]:
    if axis is None:
        return [array] * len(counts)
    per_row, rest = divmod(array.shape[axis], sum(counts))
    if rest:
        raise Fail(f"An output of the shape {array.shape} does not hold {sum(counts)} rows.")
    parts, start, leading = [], 0, (slice(None),) * axis
    for count in counts:
        end = start + count * per_row
        parts.append(array[(*leading, slice(start, end))])
        start = end
    return parts
