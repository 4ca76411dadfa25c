import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("xdg")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "diffuse-jax" / "data"


@pytest.fixture
def all_files_are_large(monkeypatch):
    monkeypatch.setattr("diffuse_jax.data.rows.SMALL_BYTES", 0)
