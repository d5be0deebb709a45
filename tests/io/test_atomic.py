import errno
import os
import signal
import stat
import struct
import subprocess
import sys

import pytest

import lowdim
from lowdim.io import atomic_write, check_writable


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "output").write_text("previous")
    return path


def assert_unchanged(path):
    assert {file.name: file.read_text() for file in path.parent.iterdir()} == {"output": "previous"}


def write_and_raise(path, error):
    with atomic_write(path) as file:
        file.write(b"partial")
        raise error


@pytest.fixture
def other_group(path):
    groups = [1234] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {path.stat().st_gid})
    if not groups:
        pytest.skip("The user has no supplementary group.")
    os.chown(path, -1, groups[0])
    return groups[0]


def test_interrupted_write_leaves_only_the_previous_file(path):
    with pytest.raises(KeyboardInterrupt):
        write_and_raise(path, KeyboardInterrupt())
    assert_unchanged(path)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_temporary_file_never_has_more_permissions(path, mode, monkeypatch):
    def open_and_record_mode(*arguments, open_file=os.open):
        descriptor = open_file(*arguments)
        initial_modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    initial_modes = []
    path.chmod(mode)
    (link := path.with_name("link")).symlink_to(path)
    monkeypatch.setattr(os, "open", open_and_record_mode)
    with atomic_write(link) as file:
        file.write(b"new")
    assert initial_modes == [0o600]
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)
    assert link.is_symlink()


def test_new_file_follows_the_umask(path):
    with atomic_write(new_path := path.with_name("new")):
        pass
    assert new_path.stat().st_mode == path.stat().st_mode


def test_overwriting_preserves_the_group(path, other_group):
    path.chmod(0o640)
    with atomic_write(path) as file:
        assert os.fstat(file.fileno()).st_gid == other_group
    assert (path.stat().st_gid, stat.S_IMODE(path.stat().st_mode)) == (other_group, 0o640)


def test_overwriting_fails_if_another_group_would_gain_access(path, other_group, monkeypatch):
    def raise_permission_error(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "fchown", raise_permission_error)
    path.chmod(0o640)
    with pytest.raises(ValueError, match=f"its group {other_group} cannot be preserved"):
        check_writable(path)
    assert_unchanged(path)
    path.chmod(0o644)
    check_writable(path)


@pytest.mark.parametrize("is_inherited", [False, True])
def test_overwriting_neither_drops_nor_inherits_an_acl(path, is_inherited):
    # Linux's encoding of user::rw-, user:1234:r--, group::---, mask::r--, other::---.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    acl_path, acl_type = (path.parent, "default") if is_inherited else (path, "access")
    try:
        os.setxattr(acl_path, f"system.posix_acl_{acl_type}", acl)
    except OSError, AttributeError:
        pytest.skip("The file system has no POSIX ACLs.")
    with atomic_write(path):
        pass
    names = [name for name in os.listxattr(path) if "posix_acl" in name]
    assert [os.getxattr(path, name) for name in names] == ([] if is_inherited else [acl])


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: path.touch(0o444), "read-only"),
    ],
)
def test_save_replaces_only_a_writable_regular_file(tmp_path, create, message):
    create(path := tmp_path / "model")
    expected = path.stat()
    with pytest.raises(OSError, match=f"{message}: .*model"):
        lowdim.save(lowdim.PCA(2), path)
    assert (list(tmp_path.iterdir()), path.stat()) == ([path], expected)


def test_write_error_names_the_output_file(path):
    with pytest.raises(OSError, match="No space") as raised:
        write_and_raise(path, OSError(errno.ENOSPC, "No space left on device"))
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(path))
    with pytest.raises(FileNotFoundError, match="absent/output"):
        write_and_raise(path.parent / "absent/output", AssertionError())


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_termination_removes_every_temporary_file(path, name):
    code = f"""
import pathlib, signal
from lowdim.io import atomic_write
signal.signal(signal.{name}, signal.SIG_DFL)  # nohup would have it ignored.
with atomic_write(pathlib.Path("output")), atomic_write(pathlib.Path("other")):
    signal.raise_signal(signal.{name})
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=path.parent, timeout=300)
    assert result.returncode == -signal.Signals[name]
    assert_unchanged(path)


def test_protected_path_is_recognized_through_a_link(path):
    (link := path.with_name("link")).symlink_to(path)
    with pytest.raises(ValueError, match="would replace"):
        check_writable(link, protected_paths=[path])
