"""Whole generations on this machine, against ONNX Runtime's tokens."""

import functools
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import ortcore
from ortcore import errors
from ortcore.runtime.state import State
from ortcore.testing import make_model
from ortcore_cli import main
from ortcore_generate import decoder as decoding
from tests.frontends.decoders import VOCABULARY, Oracle, decoder
from tests.frontends.generate.folders import (
    BOS,
    EOS,
    byte_fallback_tokenizer,
    chat_tokens,
    model_folder,
)

NUMPY = ["NumPyExecutionProvider"]
PROMPT = "Why?"
decoder = functools.cache(decoder)


def expected(prompt, count, form="builder"):
    tokens = Oracle(decoder(form)).greedy(prompt, count)
    assert EOS not in tokens and len(set(tokens)) > count / 3
    return tokens


def finished(generation):
    assert "".join(generation) == generation.text
    return generation


def generate(folder, prompt=PROMPT, **options):
    return finished(ortcore.generate(folder, prompt, **{"providers": NUMPY, **options}))


@pytest.fixture
def folder(tmp_path):
    return model_folder(tmp_path, decoder("builder"))


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each call to a model."""
    found, run = [], State._run

    def counted(state, names, feed, options):
        found.append(feed["input_ids"].shape[1])
        return run(state, names, feed, options)

    monkeypatch.setattr(State, "_run", counted)
    return found


@pytest.mark.parametrize(
    ("form", "providers"),
    [("builder", None), ("spelled", None), ("half", NUMPY), ("merged", NUMPY)],
)
def test_each_form_gives_onnx_runtimes_tokens_with_its_prompt_read_in_parts(
    tmp_path, monkeypatch, calls, form, providers
):
    monkeypatch.setattr(decoding, "_LOGITS_BYTES", 20 * 4 * VOCABULARY)
    prompt = "a prompt that is longer than two parts"
    folder = model_folder(tmp_path, decoder(form))
    generation = generate(folder, prompt, max_tokens=12, providers=providers)
    assert generation.prompt_tokens == chat_tokens(prompt)
    assert generation.tokens == expected(chat_tokens(prompt), 12, form)
    assert generation.text == byte_fallback_tokenizer().decode(generation.tokens)
    assert generation.finish_reason == "max_tokens" and generation.tokens_per_second > 0
    assert max(calls) == 20 and sum(calls) == len(chat_tokens(prompt)) + 11


def test_raw_has_no_template_and_has_the_tokenizers_own_start(folder):
    generation = generate(folder, raw=True, max_tokens=5)
    assert generation.tokens == expected([BOS, *PROMPT.encode()], 5)


@pytest.mark.parametrize("name", ["generation_config.json", "genai_config.json", "config.json"])
def test_any_of_the_end_tokens_ends_the_text(tmp_path, name):
    tokens = expected(chat_tokens(PROMPT), 8)
    config = {"eos_token_id": [VOCABULARY, tokens[5]], "head_dim": 16}
    config = {"model": config} if "genai" in name else config
    generation = generate(model_folder(tmp_path, decoder("builder"), {name: config}))
    assert generation.tokens == tokens[: tokens.index(tokens[5])]
    assert generation.finish_reason == "end_token"


def test_a_full_context_ends_the_text_and_a_longer_prompt_is_refused(tmp_path):
    limit = len(chat_tokens(PROMPT)) + 3
    config = {"config.json": {"head_dim": 16, "n_positions": limit}}
    folder = model_folder(tmp_path, decoder("builder"), config)
    with pytest.warns(errors.OrtcoreWarning, match=f"context of {limit} tokens"):
        generation = generate(folder, max_tokens=None)
    assert (len(generation.tokens), generation.finish_reason) == (3, "context_length")
    (folder / "model.onnx").write_text("The refusal comes before the weights are read.")
    with pytest.raises(errors.InvalidArgument, match=f"{limit} tokens, and the model's context"):
        ortcore.generate(folder, f"{PROMPT}abc")


def test_a_long_rope_model_reads_its_text_again_when_that_outgrows_the_short_context(
    tmp_path, calls
):
    start = len(chat_tokens(PROMPT)) + 2
    config = {"original_max_position_embeddings": start, "rope_scaling": {"long_factor": [2]}}
    folder = model_folder(tmp_path, decoder("spelled"), {"config.json": config})
    assert generate(folder, max_tokens=6).tokens == expected(chat_tokens(PROMPT), 6, "spelled")
    assert calls == [start - 3, 1, 1, 1, start + 1, 1, 1]


def test_a_seed_repeats_a_text_also_in_threads_that_share_a_model(folder):
    with ortcore.TextModel(folder, providers=NUMPY) as model, ThreadPoolExecutor(4) as pool:

        def sample(seed):
            return finished(model.generate(PROMPT, max_tokens=12, temperature=2, seed=seed)).tokens

        first, second, third, fourth = pool.map(sample, [1, 2, 1, 2])
    assert first == third != second == fourth
    with pytest.raises(errors.Fail, match="closed"):
        model.generate(PROMPT)


def test_tokens_are_computed_on_demand(folder, calls):
    with ortcore.generate(folder, PROMPT, providers=NUMPY) as generation:
        assert not calls
        next(generation)
    assert len(calls) == len(generation.tokens) + 1 < 100
    assert list(generation) == [] and generation.finish_reason is None


def test_a_state_that_is_lost_again_and_again_is_an_error(folder, monkeypatch):
    def lose(*_):
        raise errors.StateLost("gone")

    monkeypatch.setattr(State, "run", lose)
    with pytest.raises(errors.StateLost):
        generate(folder)


def reciter(text, **more_inputs):
    """A model with no cache, in which each of the text's bytes is followed by the next."""
    tokens = [*text.encode(), EOS]
    table = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    table[tokens[:-1], tokens[1:]] = 1
    inputs = {"input_ids": (np.int32, [1, "n"]), **more_inputs}
    return make_model(
        [make_node("Gather", ["t", "input_ids"], ["logits"])], inputs, None, {"t": table}
    )


def test_a_model_of_another_kind_is_refused(tmp_path):
    model = reciter("a", encoder_hidden_states=(np.float32, [1, "m", 8]))
    with pytest.raises(errors.InvalidArgument, match=r"decoder-only.*'encoder_hidden_states'"):
        generate(model_folder(tmp_path, model))


@pytest.mark.parametrize(
    "options",
    [
        *({"max_tokens": -1}, {"max_tokens": 1.5}, {"temperature": -1}, {"temperature": np.nan}),
        *({"top_p": 0}, {"top_p": 1.1}, {"top_k": 0}, {"seed": -1}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(folder, options):
    with pytest.raises(errors.InvalidArgument, match=next(iter(options))):
        ortcore.generate(folder, PROMPT, **options)


def command(folder, *more):
    return main(["generate", str(folder), "--providers", *NUMPY, *more])


def test_the_command_reports_json(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
    assert command(folder, "--prompt", "-", "--system", "Hi", "--max-tokens", "6", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    tokens = expected([BOS, *b"[system]Hi", EOS, *chat_tokens(PROMPT)[1:]], 6)
    assert (report["tokens"], report["text"]) == (tokens, byte_fallback_tokenizer().decode(tokens))
    assert report["tokens_per_second"] > 0


@pytest.mark.parametrize(("encoding", "letter"), [("utf-8", "ü"), ("ascii", r"\xfc")])
def test_the_command_prints_text_as_text(tmp_path, monkeypatch, capsys, encoding, letter):
    output = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
    monkeypatch.setattr("sys.stdout", output)
    folder = model_folder(tmp_path, reciter(">\x1b[2J\r\x9b\u202e\n\tü"))
    assert command(folder, "--prompt", ">", "--raw") == 0
    printed = output.buffer.getvalue().decode(encoding)
    assert printed == r"\x1b[2J\r\x9b\u202e" + f"\n\t{letter}\n"
    assert "no key-value cache" in capsys.readouterr().err
