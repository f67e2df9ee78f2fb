"""What a workload is: its files, and a task that does one unit of work on a runtime."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import turns


class Runtime:
    """Opens sessions at their default settings."""

    def __init__(self, name, providers=None):
        self.name, self.providers = name, providers
        self.sessions = []

    def open(self, path):
        self.sessions.append(turns.open_runtime(self.name, path, self.providers))
        return self.sessions[-1]


class Task(ABC):
    def __init__(self):
        # How long each phase of the last run took.
        self.seconds = {}

    def prepare(self):  # noqa: B027
        """Called before each run, and not timed."""

    @abstractmethod
    def run(self):
        """Do the unit of work, and return its answer as an array."""

    def error(self, answer, own):
        """How far another runtime's answer lies from this one's.

        For floats it is the relative distance, and for integers the share that differ.
        """
        if answer.shape != own.shape:
            return math.inf
        if own.dtype.kind != "f":
            return float(np.mean(answer != own))
        return float(np.linalg.norm(answer - own) / np.linalg.norm(own))

    @contextlib.contextmanager
    def phase(self, name):
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start


class Calls(Task):
    """A call for each feed. The answer joins what `read` takes from each call's outputs."""

    def __init__(self, session, feeds, read=lambda outputs: outputs[0]):
        super().__init__()
        self._session, self._feeds, self._read = session, feeds, read

    def run(self):
        answers = [self._read(self._session.run(None, feed)) for feed in self._feeds]
        return np.concatenate(answers, axis=None)


class Generation(Task):
    """Greedy decoding. The answer is the tokens."""

    @abstractmethod
    def generate(self, choose):
        """The tokens, where `choose(logits)` picks each."""

    def run(self):
        return np.array(self.generate(lambda logits: int(logits.argmax())))

    def error(self, answer, own):
        """The most by which a token's logit falls short of the best, when fed the answer's tokens.

        Two runtimes may part at a near tie and share no token after it, though both are right.
        """
        tokens, shortfalls = iter(answer.tolist()), []

        def follow(logits):
            token = next(tokens, int(logits.argmax()))
            shortfalls.append(logits.max() - logits[token])
            return token

        self.prepare()
        is_whole = self.generate(follow) == answer.tolist()
        return float(np.max(shortfalls)) if is_whole else math.inf


@dataclass(frozen=True)
class Workload:
    name: str
    # Called with a Runtime and the paths of `files`. It is pickled, so it cannot be a lambda.
    start: Callable[..., Task]
    files: tuple[str, ...]
    # The most that `Task.error` may be.
    tolerance: float = 1e-3
    # From the same paths, the billions of units of work in each phase, by phase and unit.
    count: Callable[..., dict[tuple[str, str], float]] | None = None

    def paths(self, folder):
        return [Path(folder, name) for name in self.files]


# Rounding activations to 8 bits turns last-digit differences into whole steps. A token is then
# accepted if ONNX Runtime finds it at least 1/e as likely as its own choice.
QUANTIZED_LOGITS = 1.0


def encoder_of(tokenizer_path):
    """A function from text to token ids."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    return lambda text: tokenizer.encode(text).ids


def cache_names(session):
    """For each output of a decoder's key-value cache, the input that it comes back as."""
    pasts = [arg.name for arg in session.get_inputs() if arg.name.startswith("past_key_values")]
    return {past.replace("past_key_values", "present"): past for past in pasts}
