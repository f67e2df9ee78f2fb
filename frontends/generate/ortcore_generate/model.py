"""`ortcore.TextModel` and `ortcore.generate`."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import ortcore
from ortcore.errors import Fail, InvalidArgument, warn
from ortcore_generate.decoder import Decoder, Session
from ortcore_generate.folder import ModelFolder
from ortcore_generate.generation import Generation, Request
from ortcore_generate.sampling import Sampler, check_count
from ortcore_generate.vocabulary import Prompt, Vocabulary

if TYPE_CHECKING:
    from ortcore.cluster import ClusterOptions

DEFAULT_MAX_TOKENS = 1024


class TextModel:
    """A decoder with its tokenizer and chat template. Threads may generate with it at once.

    Args:
        folder: as optimum or onnxruntime-genai's builder writes it, or an .onnx file in one.
        providers, sess_options: as for a session.
        address, cluster_options: as for a cluster session. With neither, the model runs here.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        providers: Sequence[Any] | None = None,
        sess_options: ortcore.SessionOptions | None = None,
        address: str | None = None,
        cluster_options: "ClusterOptions | None" = None,
    ) -> None:
        self._folder = ModelFolder(folder)
        self._vocabulary = Vocabulary(self._folder)
        self._choices = providers, sess_options, address, cluster_options
        self._decoder: Decoder | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()

    @property
    def session(self) -> Any:
        """It opens at first use, so that a bad request is refused before the weights are read."""
        return self._open().session

    def _open(self) -> Decoder:
        with self._lock:
            if self._is_closed:
                raise Fail("The model is closed.")
            if self._decoder is None:
                with contextlib.ExitStack() as resources:
                    session = self._open_session(resources)
                    self._decoder = Decoder(session, self._folder, self._vocabulary.size)
                    self._resources = resources.pop_all()
            return self._decoder

    def _open_session(self, resources: contextlib.ExitStack) -> Session:
        path, (providers, options, address, limits) = self._folder.model, self._choices
        if address is None and limits is None:
            return ortcore.InferenceSession(path, options, providers)
        from ortcore.cluster import InferenceSession

        return resources.enter_context(
            InferenceSession(path, providers, address, sess_options=options, cluster_options=limits)
        )

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        raw: bool = False,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Generation:
        """The answer to a prompt, as an iterator over pieces of text.

        Args:
            max_tokens: None goes on to an end token, or to the end of the model's context.
            temperature: 0 takes the likeliest token each time.
            raw: continue the prompt as it is, without the chat template.
            template_variables: more for the template, such as `enable_thinking` or `tools`.
        """
        check_count("max_tokens", max_tokens, least=0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        tokens = self._vocabulary.encode(prompt, raw, template_variables or {})
        limit = self._folder.context_length()
        if limit and len(tokens) >= limit:
            raise InvalidArgument(
                f"The prompt has {len(tokens)} tokens, and the model's context holds {limit}, "
                "the answer included."
            )
        if not self._vocabulary.end_ids:
            warn(f"{self._folder.path} names no end token, so only max_tokens ends the text.")
        request = Request(tokens, sampler, max_tokens, limit)
        return Generation(request, self._open(), self._vocabulary)

    def close(self) -> None:
        """Release the session. On a cluster, generations in progress then raise."""
        with self._lock, self._resources:
            self._is_closed, self._decoder = True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def generate(
    folder: str | os.PathLike[str],
    prompt: Prompt,
    *,
    providers: Sequence[Any] | None = None,
    sess_options: ortcore.SessionOptions | None = None,
    address: str | None = None,
    cluster_options: "ClusterOptions | None" = None,
    **options: Any,
) -> Generation:
    """`TextModel(...).generate(prompt, **options)`, with a model that closes when the text ends."""
    if address is not None and cluster_options is None:
        from ortcore.cluster import ClusterOptions

        # One sequence can use one replica. The other nodes are spares.
        cluster_options = ClusterOptions(max_replicas=1)
    model = TextModel(
        folder,
        providers=providers,
        sess_options=sess_options,
        address=address,
        cluster_options=cluster_options,
    )
    generation = model.generate(prompt, **options)
    generation.resources.callback(model.close)
    return generation
