"""Real libraries, unedited, give the same answers through the alias as on ONNX Runtime."""

import importlib.util
import json
import shutil

import pytest
from numpy.testing import assert_allclose

from benchmarks.models import MINILM_REPOSITORY
from tests.core.api.support import python, script


def require(*modules):
    for module in ("onnxruntime", *modules):
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")


def check(program, *arguments):
    """The program prints JSON: where `onnxruntime` came from, exact results, and numbers."""
    source, exact, numbers = json.loads(python(program, *arguments)[0])
    printed, _ = python("-m", "ortcore.as_onnxruntime", program, *arguments)
    our_source, our_exact, our_numbers = json.loads(printed)
    assert our_source != source
    assert our_exact == exact
    assert_allclose(our_numbers, numbers, atol=1e-4)


def test_scikit_learn_exports(tmp_path):
    require("skl2onnx")
    program = """
        import json, numpy as np, onnxruntime
        from skl2onnx import to_onnx
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.pipeline import make_pipeline

        texts = np.array(["Rain and wind", "Sun all day", "More rain", "Warm sun", "Cold wind"])
        pipeline = make_pipeline(TfidfVectorizer(), RandomForestClassifier(5, random_state=0))
        pipeline.fit(texts, ["bad", "good", "bad", "good", "bad"])
        model = to_onnx(pipeline, texts, options={TfidfVectorizer: {"locale": "C.UTF-8"}})
        session = onnxruntime.InferenceSession(model.SerializeToString())
        labels, maps = session.run(None, {"X": np.array(["SUN, warm!", "rain", ""])})
        signature = [str(arg) for arg in session.get_inputs() + session.get_outputs()]
        exact = [signature, labels.tolist(), [list(row) for row in maps]]
        print(json.dumps([onnxruntime.__file__, exact, [list(row.values()) for row in maps]]))
    """
    check(script(tmp_path, program))


def test_magika_tells_file_types(tmp_path):
    require("magika")
    program = """
        import json, pathlib, onnxruntime
        from magika import Magika

        samples = [pathlib.Path(json.__file__).read_bytes(), json.dumps(dir(json)).encode()]
        found = list(map(Magika().identify_bytes, samples))
        labels, scores = [str(f.output.label) for f in found], [f.score for f in found]
        print(json.dumps([onnxruntime.__file__, labels, scores]))
    """
    check(script(tmp_path, program))


def test_fastembed_embeds_sentences(tmp_path, hub_file, minilm):
    require("fastembed")
    shutil.copy(minilm, tmp_path / "model.onnx")
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        shutil.copy(hub_file(MINILM_REPOSITORY, f"{name}.json"), tmp_path)
    program = """
        import json, sys, onnxruntime
        from fastembed import TextEmbedding

        name, folder = "sentence-transformers/all-MiniLM-L6-v2", sys.argv[1]
        model = TextEmbedding(name, folder, specific_model_path=folder, local_files_only=True)
        texts = ["A short one.", "Rather a longer sentence, to be padded against.", "Odd one out"]
        vectors = [vector.tolist() for vector in model.embed(texts, batch_size=2)]
        print(json.dumps([onnxruntime.__file__, model.model.model.get_providers(), vectors]))
    """
    check(script(tmp_path, program), tmp_path)
