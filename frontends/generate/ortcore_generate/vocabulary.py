"""From a prompt to tokens, and from tokens back to text as they arrive."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ortcore.errors import InvalidArgument, NoSuchFile, warn
from ortcore_generate.extra import require_extra
from ortcore_generate.folder import ModelFolder

# A user's words, or a conversation: messages that each have a `role` and a `content`.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Vocabulary:
    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._tokenizer = tokenizer = _read_tokenizer(folder)
        self.size: int = tokenizer.get_vocab_size()
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token for token, entry in added.items() if entry.special}
        # A chat model's config often has only its base model's end token.
        spelled = folder.special_tokens().get("eos_token")
        self.end_ids = folder.end_ids() | {spelled and tokenizer.token_to_id(spelled)} - {None}

    def encode(self, prompt: Prompt, raw: bool, variables: Mapping[str, Any]) -> list[int]:
        from ortcore_generate.templates import render_chat

        messages = _messages(prompt)
        if not raw and (chat := render_chat(self._folder, messages, variables)) is not None:
            return self._encode(chat, add_special_tokens=False)  # The template spells them.
        if not isinstance(prompt, str):
            why = "raw is set" if raw else f"{self._folder.path} has none"
            raise InvalidArgument(f"Messages need a chat template, and {why}.")
        if not raw:
            warn(f"{self._folder.path} has no chat template, so the prompt is continued as it is.")
        return self._encode(prompt, add_special_tokens=True)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is not valid Unicode: {error.reason}.") from None
        if tokens := self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids:
            return tokens
        raise InvalidArgument("The prompt is empty, and the model needs a token to start from.")

    def spelling(self, token: int) -> str | None:
        """None for a token that is no text: a special one, or one that pads the vocabulary."""
        return None if token in self._special else self._tokenizer.id_to_token(token)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


class TextStream:
    """Pieces of text which join to what decoding all the tokens at once gives."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # The last piece's tokens. Decoders treat a text's first token apart, so these go first.
        self._before: list[int] = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that no later token can change. It may be empty."""
        if (spelling := self._vocabulary.spelling(token)) is None:
            return ""
        self._pending.append(token)
        # A run of byte tokens is decoded as one, and a bad byte at its end spoils all of it.
        if _BYTE_TOKEN.fullmatch(spelling):
            return ""
        if (piece := self.rest()).endswith(_REPLACEMENT):  # A character may be incomplete.
            return ""
        self._before, self._pending = self._pending, []
        return piece

    def rest(self) -> str:
        """The text that has been held back."""
        decode = self._vocabulary.decode
        return decode([*self._before, *self._pending])[len(decode(self._before)) :]


def _read_tokenizer(folder: ModelFolder) -> Any:
    require_extra()
    from tokenizers import Tokenizer

    if (path := folder.find("tokenizer.json")) is None:
        raise NoSuchFile(
            f"{folder.path} has no tokenizer.json. transformers writes one when it saves a fast "
            "tokenizer."
        )
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower class.
        raise InvalidArgument(f"{path} is not a tokenizer: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _messages(prompt: Prompt) -> list[Mapping[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    is_list = isinstance(prompt, list | tuple) and prompt
    if is_list and all(isinstance(message, Mapping) and "role" in message for message in prompt):
        return list(prompt)
    raise InvalidArgument("A prompt is a string, or a list of dicts with a `role` and a `content`.")
