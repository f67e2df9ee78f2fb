import importlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from ortcore.plugin import BlobCache, OrtcoreWarning, code_digest


def test_a_key_is_never_a_path(tmp_path):
    cache = BlobCache(tmp_path / "cache")
    cache.put("../key", b"value")
    assert cache.get("../key") == b"value" and cache.get("other") is None
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"X" + b[1:]])
def test_damage_is_a_miss(tmp_path, damage):
    cache = BlobCache(tmp_path)
    cache.put("key", b"value")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None


def test_the_least_recently_used_goes_first_and_other_files_stay(tmp_path):
    cache = BlobCache(tmp_path, max_bytes=2500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    for key in "ab":
        cache.put(key, bytes(1000))
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]
    assert (tmp_path / "notes.txt").exists()


def test_readers_never_see_half_a_write(tmp_path):
    def use(number):
        BlobCache(tmp_path).put("key", bytes([number]) * 100_000)
        return len(set(BlobCache(tmp_path).get("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, range(20))) == {1}


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(OrtcoreWarning, match="Could not write"):
        BlobCache(tmp_path / "file").put("key", b"value")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        BlobCache(tmp_path).put("key", b"value")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [mode]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    BlobCache("~/cache").put("key", b"value")
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_the_code_digest_follows_every_source_file_and_no_bytecode(tmp_path, monkeypatch):
    (kernels := tmp_path / "digested/kernels").mkdir(parents=True)
    (kernels.parent / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("digested")

    def digest_with(name, text):
        (kernels / name).parent.mkdir(exist_ok=True)
        (kernels / name).write_text(text)
        return code_digest.__wrapped__("digested")

    first = digest_with("add.cu", "a + b")
    assert digest_with("__pycache__/add.pyc", "bytecode") == first
    assert digest_with("add.cu", "a - b") != first
