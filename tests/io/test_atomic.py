import errno
import os
import stat

import pytest

from eigenaxis.io.filesystem import replace_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")


@pytest.fixture
def existing_file(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    return tmp_path / "out.csv"


def test_target_is_replaced_only_on_exit(existing_file):
    with replace_atomically(existing_file) as temporary:
        temporary.write_text("later")
        assert temporary.suffix == ".csv" and existing_file.read_text() == "earlier"
    assert existing_file.read_text() == "later" and list(existing_file.parent.iterdir()) == [
        existing_file
    ]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ValueError(), OSError(errno.ENOSPC, "")])
def test_exception_preserves_target_and_removes_temporary(existing_file, error):
    with pytest.raises(type(error)), replace_atomically(existing_file) as temporary:
        temporary.write_text("half")
        raise error
    assert existing_file.read_text() == "earlier" and list(existing_file.parent.iterdir()) == [
        existing_file
    ]


def test_error_names_requested_path(tmp_path):
    with (
        pytest.raises(FileNotFoundError, match=r"out\.csv"),
        replace_atomically(tmp_path / "no/out.csv"),
    ):
        pass


@requires_posix
def test_permissions_are_preserved(existing_file):
    existing_file.chmod(0o600)
    with replace_atomically(existing_file) as temporary:
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert stat.S_IMODE(existing_file.stat().st_mode) == 0o600


@requires_posix
def test_symlink_is_followed(existing_file):
    link = existing_file.with_name("link.csv")
    link.symlink_to(existing_file)
    with replace_atomically(link) as temporary:
        temporary.write_text("later")
    assert link.is_symlink() and existing_file.read_text() == "later"


@requires_posix
def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with replace_atomically(tmp_path / "pipe") as path:
        assert path.is_fifo()
    assert (tmp_path / "pipe").is_fifo()
