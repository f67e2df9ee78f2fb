"""Times a chat model beside a peer: reading a prompt, and decoding.

Every runtime is fed the same tokens and keeps its cache on the GPU. The logits come to the host.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import onnxruntime

from benchmarks.gpu import peers
from benchmarks.gpu.backends import DTYPES
from benchmarks.gpu.chat_model import Llama, chat_model, feed_for
from benchmarks.gpu.measuring import fallbacks, median_milliseconds, verdict
from ortcore.testing import run_model


class Chat(NamedTuple):
    label: str
    llama: Llama
    prompt: int
    total: int

    @property
    def tokens(self):
        return np.random.default_rng(0).integers(0, self.llama.vocabulary, self.total).tolist()

    def calls(self):
        """Each call's feed, and whether it is the first."""
        tokens = self.tokens
        later = (feed_for(tokens[: seen + 1], seen) for seen in range(self.prompt, self.total))
        return [(feed_for(tokens[: self.prompt], 0), True), *((feed, False) for feed in later)]


def _with_state(session, chat, dtype):
    state, empty = session.stateful(chat.llama.carry), chat.llama.empty_cache(dtype)
    return lambda feed, is_first: state.run(["logits"], feed | empty if is_first else feed)[0]


def with_shared_buffers(session, chat, dtype, device):
    """As onnxruntime-genai does: one buffer is both ends of each cache."""
    binding, zeros = session.io_binding(), chat.llama.empty_cache(dtype, chat.total)
    for present, past in chat.llama.carry.items():
        cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros[past], device)
        binding.bind_ortvalue_input(past, cache)
        binding.bind_ortvalue_output(present, cache)

    def run(feed, is_first):
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((*feed["input_ids"].shape, chat.llama.vocabulary), dtype)
        binding.bind_output("logits", "cpu", 0, dtype, logits.shape, logits.ctypes.data)
        session.run_with_iobinding(binding)
        return logits

    return run


def _open_peer(backend, model, chat, precision, rehearses):
    def onnx_runtime():
        name, session = peers.onnx_runtime(backend, model, precision, rehearses)
        run = with_shared_buffers(session, chat, DTYPES[precision], backend.key)
        for call in chat.calls():
            run(*call)
        return name, run

    return peers.first_that_runs([onnx_runtime])


def _decoding(run, calls):
    """Makes the next call of an endless series of chats. A median leaves out their prompts."""
    run(*calls[0])
    series = itertools.cycle([*calls[1:], calls[0]])
    return lambda: run(*next(series))


def measure(chat, backends, seconds, rehearses=False):
    """Two rows for each backend and precision."""
    models = functools.cache(lambda dtype: chat_model(chat.llama, dtype).SerializeToString())
    whole = feed_for(chat.tokens, 0) | chat.llama.empty_cache(np.float32)
    expected = run_model(models(np.float32), whole, ["NumPyExecutionProvider"])[0]
    calls, cut = chat.calls(), chat.prompt
    for backend, precision in ((b, precision) for b in backends for precision in b.chat_precisions):
        dtype = DTYPES[precision]
        peer, run_peer = _open_peer(backend, models(dtype), chat, precision, rehearses)
        with fallbacks() as warned:
            sessions = backend.sessions(models(dtype), precision, rehearses)
            runs = {mode: _with_state(session, chat, dtype) for mode, session in sessions.items()}
            logits = [np.concatenate([run(*c) for c in calls], 1) for run in runs.values()]
            runs |= {"peer": run_peer} if run_peer else {}
            prompts = {name: functools.partial(run, *calls[0]) for name, run in runs.items()}
            prompt_times = median_milliseconds(prompts, seconds)
            tokens = {name: _decoding(run, calls) for name, run in runs.items()}
            token_times = median_milliseconds(tokens, 2 * seconds)
        common = {"backend": backend.title, "weights": "seeded", "warnings": warned}
        for name, part, times, targets in (
            (f"a prompt of {cut}", np.s_[:, :cut], prompt_times, {}),
            ("a token", np.s_[:, cut:], token_times, backend.targets(batch=1)),
        ):
            yield {
                "workload": f"{chat.label}, {name}",
                "peer_name": peer,
                "targets": targets,
                **common,
                **verdict([y[part] for y in logits], expected[part], precision),
                **times,
            }
