"""The on-disk cache."""

import pytest

from ckpteval.core.cache import Cache


def filled(file, **entries):
    cache = Cache(file)
    for key, value in entries.items():
        cache.put(key, value)
    cache.save()
    return Cache(file)


def test_a_save_keeps_only_the_entries_that_were_used(tmp_path):
    cache = filled(tmp_path / "cache", zero=0.0, unused=[1])
    assert (cache.get("zero"), cache.get("absent")) == (0.0, None)
    cache.put("new", "text")
    cache.save()
    assert list(map(Cache(tmp_path / "cache").get, ["zero", "unused", "new"])) == [0, None, "text"]


def test_nothing_is_written_without_a_new_entry(tmp_path):
    cache = filled(tmp_path / "cache", a=1, b=2)
    assert cache.get("a") == 1
    (tmp_path / "cache").unlink()
    cache.save()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("content", [b'{"a": 1', b"7", b"[1]", b"\xff", b"a (1, 2)\nb (3, 4)"])
def test_a_damaged_file_counts_as_empty(tmp_path, content):
    (tmp_path / "cache").write_bytes(content)
    assert Cache(tmp_path / "cache").get("a") is None
    assert filled(tmp_path / "cache", a=2).get("a") == 2
