"""The ways in which a program keeps a decoder's key-value cache between calls.

Each has `step(feed)`, which returns the logits, and `clear()`. One that `can_rewind` also has
`mark()`, and `rewind()` to forget the steps since then.
"""

import importlib

import numpy as np

from benchmarks.field.tasks import cache_names

_BUFFER_POSITIONS = 2048


class Arrays:
    """`run` returns NumPy arrays, and is fed them."""

    can_rewind = True

    def __init__(self, runtime, session, heads, head_size):
        self._runtime, self._session = runtime, session
        self._heads, self._head_size = heads, head_size
        self._carry = cache_names(session)
        self._pasts = self._marked = None

    def _zeros(self, positions):
        shape = 1, self._heads, positions, self._head_size
        return {past: np.zeros(shape, np.float32) for past in self._carry.values()}

    def clear(self):
        self._pasts = self._zeros(0)

    def mark(self):
        self._marked = self._pasts

    def rewind(self):
        self._pasts = self._marked

    def step(self, feed):
        logits, *presents = self._session.run(["logits", *self._carry], feed | self._pasts)
        self._pasts = dict(zip(self._carry.values(), presents))
        return logits


class Bound(Arrays):
    """Each call's OrtValues are bound as the next one's inputs."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._binding = self._session.io_binding()
        # The first to be bound is the first of `get_outputs`.
        self._binding.bind_output("logits")

    def _zeros(self, positions):
        wrap = importlib.import_module(self._runtime.name).OrtValue.ortvalue_from_numpy
        return {past: wrap(array) for past, array in super()._zeros(positions).items()}

    def _run(self, feed):
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return self._binding.get_outputs()

    def step(self, feed):
        for present, past in self._carry.items():
            self._binding.bind_ortvalue_input(past, self._pasts[past])
            self._binding.bind_output(present)
        logits, *presents = self._run(feed)
        self._pasts = dict(zip(self._carry.values(), presents))
        return logits.numpy()


class SharedBuffer(Bound):
    """One buffer is bound as both past and present, as in onnxruntime-genai."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._buffers = self._zeros(_BUFFER_POSITIONS)
        for present, past in self._carry.items():
            self._binding.bind_ortvalue_input(past, self._buffers[past])
            self._binding.bind_ortvalue_output(present, self._buffers[past])

    def clear(self):
        """The attention mask alone says how much of the buffer is in use."""

    def step(self, feed):
        return self._run(feed)[0].numpy()


class Stateful(Arrays):
    """`session.stateful` keeps the cache."""

    can_rewind = False

    def clear(self):
        super().clear()
        self._state = self._session.stateful(self._carry)

    def step(self, feed):
        (logits,) = self._state.run(["logits"], feed | self._pasts)
        self._pasts = {}
        return logits


def stateful(runtime, session, *sizes):
    """ONNX Runtime has no `stateful`, and gets the shared buffer, its own way to avoid copies."""
    kind = Stateful if hasattr(session, "stateful") else SharedBuffer
    return kind(runtime, session, *sizes)
