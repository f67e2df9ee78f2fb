"""Choosing tokens, and streaming their text."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ortcore import errors
from ortcore_generate.folder import ModelFolder
from ortcore_generate.sampling import Sampler
from ortcore_generate.vocabulary import TextStream, Vocabulary
from tests.frontends.generate.folders import byte_fallback_tokenizer, model_folder

TEXT = "the café 日本語 👩‍👩‍👧 isn't  going .\n" * 2


def trained(pre_tokenizer, decoder, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    trainer = tokenizer.model.get_trainer()
    for name, value in {"vocab_size": 50, "show_progress": False, **options}.items():
        setattr(trainer, name, value)
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


TOKENIZERS = {
    "byte fallback": byte_fallback_tokenizer,
    "byte level": lambda: trained(pre_tokenizers.ByteLevel(), decoders.ByteLevel()),
    "metaspace": lambda: trained(pre_tokenizers.Metaspace(), decoders.Metaspace()),
    "word piece": lambda: trained(
        pre_tokenizers.Whitespace(), decoders.WordPiece(), continuing_subword_prefix="##"
    ),
    "suffix": lambda: trained(
        pre_tokenizers.Whitespace(), decoders.BPEDecoder(), end_of_word_suffix="</w>"
    ),
}


def streamed(tmp_path, tokenizer):
    vocabulary = Vocabulary(ModelFolder(model_folder(tmp_path, "", {"tokenizer.json": tokenizer})))

    def pieces(tokens):
        stream = TextStream(vocabulary)
        return [*map(stream.add, tokens), stream.rest()]

    return pieces


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_join_to_the_whole_text_whatever_the_tokens(tmp_path, kind):
    tokenizer = TOKENIZERS[kind]()
    pieces, sound = streamed(tmp_path, tokenizer), tokenizer.encode(TEXT).ids
    assert not any("\N{REPLACEMENT CHARACTER}" in piece for piece in pieces(sound))
    random, size = np.random.default_rng(0), tokenizer.get_vocab_size()
    for _ in range(300):
        tokens = sound[random.integers(len(sound)) :][:20]
        for _ in range(random.integers(8)):
            # The last ids are words, special tokens, and beyond the vocabulary.
            stray = random.integers(random.choice([0, size - 12]), size + 2)
            tokens.insert(random.integers(len(tokens) + 1), int(stray))
        assert "".join(pieces(tokens)) == tokenizer.decode(tokens), tokens


def test_a_character_comes_as_soon_as_it_is_whole(tmp_path):
    tokenizer = trained(pre_tokenizers.ByteLevel(False), decoders.ByteLevel(), vocab_size=1)
    assert streamed(tmp_path, tokenizer)(tokenizer.encode("a日e").ids) == [
        "a",
        "",
        "",
        "日",
        "e",
        "",
    ]


CHANCES = np.array([0.15, 0.5, 0, 0.05, 0.3])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (0, None, 1, [0, 1, 0, 0, 0]),
        (1e-320, None, 1, [0, 1, 0, 0, 0]),
        (1, None, 1, CHANCES),
        (2, None, 1, CHANCES**0.5),
        (1, None, 0.85, [0.15, 0.5, 0, 0, 0.3]),
        (1, None, 1e-9, [0, 1, 0, 0, 0]),
        (1, 2, 1, [0, 0.5, 0, 0, 0.3]),
        (1, 3, 0.82, [0, 0.5, 0, 0, 0.3]),
        (1, 99, 1, CHANCES),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_k, top_p, weights):
    logits = np.log(CHANCES, where=CHANCES > 0, out=np.full(5, -np.inf)).astype(np.float32) + 100
    sampler, draws = Sampler(temperature, top_k, top_p, seed=0), 2000
    shares = np.bincount([sampler(logits) for _ in range(draws)], minlength=5) / draws
    exact = np.divide(weights, np.sum(weights))
    assert (abs(shares - exact) <= 4 * np.sqrt(exact * (1 - exact) / draws)).all()


@pytest.mark.parametrize("logits", [[1, np.nan, 2], [0, np.inf], [-np.inf] * 2])
def test_logits_that_choose_nothing_are_an_error(logits):
    with pytest.raises(errors.Fail, match="as a logit"):
        Sampler(0, None, 1, None)(np.array(logits, np.float16))
