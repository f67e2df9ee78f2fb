"""Finding a model's files, and making tokens of a prompt."""

import importlib.util

import pytest

from ortcore import errors
from ortcore_generate.folder import ModelFolder
from ortcore_generate.vocabulary import Vocabulary
from tests.frontends.generate.folders import (
    BOS,
    EOS,
    TEMPLATE,
    byte_fallback_tokenizer,
    chat_tokens,
    model_folder,
    write,
)


@pytest.mark.parametrize(
    ("names", "given"),
    [
        ("model.onnx model_quantized.onnx", ""),
        ("onnx/model.onnx onnx/model_fp16.onnx onnx/model_q4.onnx", ""),
        ("onnx/model.onnx onnx/model_q4.onnx", "onnx"),
        ("onnx/model_q4.onnx onnx/model.onnx", "onnx/model_q4.onnx"),
        ("decoder_model_merged.onnx decoder_model.onnx decoder_with_past_model.onnx", ""),
        ("named.onnx model.onnx", ""),
        ("cpu/int4/alone.onnx", ""),
    ],
)
def test_the_first_of_these_models_is_chosen(tmp_path, names, given):
    config = {"model": {"decoder": {"filename": "named.onnx"}, "context_length": 7}}
    write(tmp_path, {**dict.fromkeys(names.split(), ""), "genai_config.json": config})
    folder = ModelFolder(tmp_path / given)
    assert (folder.model, folder.context_length()) == (tmp_path / names.split()[0], 7)


def test_links_into_a_hubs_blobs_are_not_followed_out_of_the_snapshot(tmp_path):
    write(tmp_path, {"blobs/1": "", "snapshot/config.json": {"text_config": {"n_ctx": 9}}})
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    assert ModelFolder(tmp_path / "snapshot/model.onnx").context_length() == 9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.onnx": None}, "no .onnx file"),
        ({"model.onnx": None, "onnx/q4.onnx": "", "onnx/q8.onnx": ""}, "onnx/q4.onnx, onnx/q8"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "is not a tokenizer"),
        ({"config.json": "{"}, "config.json is not JSON"),
        ({"config.json": []}, "JSON object"),
        ({"config.json": {"eos_token_id": "2"}}, "eos_token_id"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, changes, message):
    with pytest.raises(errors.OrtcoreError, match=message):
        Vocabulary(ModelFolder(model_folder(tmp_path, "", changes)))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "jinja2")
    with pytest.raises(ImportError, match=r"needs jinja2.*`text` extra"):
        encoded(tmp_path, {})


def encoded(path, changes, prompt="Hi", raw=False, **variables):
    return Vocabulary(ModelFolder(model_folder(path, "", changes))).encode(prompt, raw, variables)


@pytest.mark.parametrize(
    "entry",
    [TEMPLATE, [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]],
)
def test_a_template_may_be_in_the_tokenizers_config(tmp_path, entry):
    changes = {
        "chat_template.jinja": None,
        "tokenizer_config.json": {"chat_template": entry},
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>"},
    }
    assert encoded(tmp_path, changes) == chat_tokens("Hi")


def test_a_template_has_the_settings_and_functions_of_transformers(tmp_path):
    template = """\
  {% for m in messages %}
    {% generation %}{{ m | tojson }}{% endgeneration %}
    {% break %}
  {% endfor %}
{{ tools is none }} {{ mood }} {{ strftime_now("%%") }}
"""
    messages = [{"role": "user", "content": "<ü> {{ 1 }}"}] * 2
    tokens = encoded(tmp_path, {"chat_template.jinja": template}, messages, mood="calm")
    assert bytes(tokens).decode() == '{"role": "user", "content": "<ü> {{ 1 }}"}True calm %'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ raise_exception.__globals__.json }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_failure_is_explained(tmp_path, template, message):
    with pytest.raises(errors.InvalidArgument, match=f"chat template.*{message}"):
        encoded(tmp_path, {"chat_template.jinja": template})


def test_with_no_template_a_prompt_is_continued_and_messages_are_refused(tmp_path):
    changes = {"chat_template.jinja": None}
    with pytest.warns(errors.OrtcoreWarning, match="no chat template"):
        assert encoded(tmp_path, changes) == [BOS, *b"Hi"]
    with pytest.raises(errors.InvalidArgument, match="Messages need a chat template"):
        encoded(tmp_path, changes, [{"role": "user", "content": "Hi"}])


def test_a_tokenizers_saved_truncation_and_padding_are_ignored(tmp_path):
    tokenizer = byte_fallback_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(pad_id=EOS, length=99)
    assert encoded(tmp_path, {"tokenizer.json": tokenizer}) == chat_tokens("Hi")


@pytest.mark.parametrize(
    ("prompt", "message"), [("\udcff", "Unicode"), (["Hi"], "list of dicts"), ("", "empty")]
)
def test_a_bad_prompt_is_explained(tmp_path, prompt, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        encoded(tmp_path, {"chat_template.jinja": "{{ messages[0].content }}"}, prompt)
