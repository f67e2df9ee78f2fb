"""Folders with a tiny decoder, in which a byte's token is its value."""

import json

import onnx
from tokenizers import Tokenizer, decoders, models, processors

from tests.frontends.decoders import HEAD_SIZE, POSITIONS, VOCABULARY

BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_fallback_tokenizer():
    """As Llama 2's and Gemma's. The decoders have a few more ids than this."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>"]
    pieces += ["▁", "▁▁", "▁the", "ing", "é", "\N{REPLACEMENT CHARACTER}", "▁日本", "▁."]
    assert len(pieces) < VOCABULARY
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def chat_tokens(text):
    return [BOS, *f"[user]{text}".encode(), EOS, *b"[assistant]"]


def write(folder, files):
    """A file is given as a model, a tokenizer, text or JSON. None leaves it out."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, path)
        elif isinstance(content, Tokenizer):
            content.save(str(path))
        elif content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, encoding="utf-8")
    return folder


def model_folder(folder, model, changes=None):
    usual = {
        "model.onnx": model,
        "tokenizer.json": byte_fallback_tokenizer(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": {"content": "</s>"}},
        "chat_template.jinja": TEMPLATE,
        "config.json": {"head_dim": HEAD_SIZE, "max_position_embeddings": POSITIONS},
    }
    return write(folder, usual | (changes or {}))
