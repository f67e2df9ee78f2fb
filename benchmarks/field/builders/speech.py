"""A Piper voice and Kokoro, each with phonemes to speak."""

import json
import shutil
import subprocess
import tarfile

import numpy as np

from benchmarks.field.builders.sources import from_hub
from benchmarks.models import hub_file

_PIPER = "rhasspy/piper-voices"
_PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_KOKORO_JS = "1.2.1"

# "The quick brown fox jumps over the lazy dog. Please call the office tomorrow morning, and ask
# about the new contract."
_PHONEMES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ. "  # noqa: RUF001
    "plˈiːz kˈɔːl ðɪ ˈɑːfɪs təmˈɑːɹoʊ mˈɔːɹnɪŋ, ænd ˈæsk ɐbˌaʊt ðə nˈuː kˈɑːntɹækt."  # noqa: RUF001
)
# Kokoro is slower, and speaks about four words of them.
_KOKORO_PHONEMES = _PHONEMES[:19]


def _hub_json(repository, name):
    return json.loads(hub_file(repository, name).read_text(encoding="utf-8"))


def piper(out, have):
    from_hub(_PIPER, _PIPER_VOICE, out / "piper/model.onnx")
    codes = _hub_json(_PIPER, f"{_PIPER_VOICE}.json")["phoneme_id_map"]
    # Piper reads a start mark, the phonemes and an end mark, with a blank between each two.
    symbols = "_".join(f"^{_PHONEMES}$")
    ids = [code for symbol in symbols for code in codes[symbol]]
    np.save(out / "piper/ids.npy", np.array([ids], np.int64))


def kokoro(out, have):
    for name in ("model.onnx", "model_quantized.onnx"):
        from_hub(_KOKORO, f"onnx/{name}", out / "kokoro" / name)
    codes = _hub_json(_KOKORO, "tokenizer.json")["model"]["vocab"]
    ids = [0, *(codes[symbol] for symbol in _KOKORO_PHONEMES), 0]
    np.save(out / "kokoro/ids.npy", np.array([ids], np.int64))


def kokoro_voice(out, have):
    """The voice af_heart, from Kokoro's npm package. It has a style for each number of phonemes."""
    if not (npm := shutil.which("npm")):
        raise RuntimeError("Kokoro's voice is fetched with npm, which is not on the PATH.")
    command = [npm, "pack", "--silent", f"kokoro-js@{_KOKORO_JS}"]
    subprocess.run(command, cwd=out, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(out / f"kokoro-js-{_KOKORO_JS}.tgz") as package:
        voice = package.extractfile("package/voices/af_heart.bin").read()
    styles = np.frombuffer(voice, np.float32).reshape(-1, 1, 256)
    np.save(out / "kokoro/style.npy", styles[len(_KOKORO_PHONEMES)])


RECIPES = {
    piper: ["piper/model.onnx", "piper/ids.npy"],
    kokoro: ["kokoro/model.onnx", "kokoro/model_quantized.onnx", "kokoro/ids.npy"],
    kokoro_voice: ["kokoro/style.npy"],
}
