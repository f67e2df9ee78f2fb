"""Rank sentences against a query with MiniLM: `python rank_sentences.py [QUERY [SENTENCE...]]`."""

import os
import statistics
import sys
import timeit

import numpy as np

import ortcore

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery opens at seven on weekdays.",
    "Quantizing a model's weights can speed up inference.",
    "Hardware accelerators cut the latency of deep learning.",
    "She ran the marathon in under four hours.",
    "Penguins cannot fly, but they swim well.",
]


def main(query: str, sentences: list[str]) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch([query, *sentences])
    feed = {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }

    session = ortcore.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    (tokens,) = session.run(None, feed)

    embeddings = (tokens * feed["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"Query: {query}")
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], sentences), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    print(f"\n{session.explain()}\n")
    seconds = statistics.median(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=20))
    print(f"One run on {len(encodings)} sentences takes {1e3 * seconds:.1f} ms.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else QUERY, sys.argv[2:] or SENTENCES)
