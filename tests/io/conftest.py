import pytest

from eigenaxis.io.text import delimited


@pytest.fixture
def write_file(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def small_chunks(monkeypatch):
    """Use tiny chunks, so that quotes, line ends and type changes cross chunk boundaries."""
    monkeypatch.setattr(delimited, "get_chunk_elements", lambda: 50)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 1500)
