"""Atomic file replacement: write a temporary file in the target's directory, then rename it."""

import errno
import os
import secrets
import signal
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import BinaryIO

_ACL_ATTRIBUTE = "system.posix_acl_access"
_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGHUP", "SIGTERM")]
# The process that created each temporary file: a forked child must not remove its parent's.
_temporary_paths: dict[Path, int] = {}


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path`, unless the block fails or the process is terminated.

    A symbolic link is followed. An existing file keeps its owner (where the process may set it),
    group, mode and ACL. One that is read-only or not a regular file raises `OSError`.
    """
    with _open_temporary_file(path) as (file, target):
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        os.replace(file.name, target)


def check_writable(path: Path, protected_paths: Iterable[Path] = ()) -> None:
    """Raise `ValueError` if `atomic_write(path)` would fail or replace one of `protected_paths`."""
    target = Path(os.path.realpath(path))
    for protected_path in protected_paths:
        if _is_same_file(target, protected_path):
            raise ValueError(f"Writing {path} would replace {protected_path}. Choose another name.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no directory {target.parent}.")
    try:
        with _open_temporary_file(path):
            pass
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}.") from error


def _is_same_file(real_path: Path, other_path: Path) -> bool:
    if real_path.exists() and other_path.exists():
        return real_path.samefile(other_path)
    return str(real_path) == os.path.realpath(other_path)


@contextmanager
def _open_temporary_file(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """Yield a new file with the permissions of `path`, and the real path that it will replace."""
    target = Path(os.path.realpath(path))
    # A rename is atomic only within one file system.
    temporary_path = target.with_name(f".lowdim-{secrets.token_hex(8)}.part")
    try:
        metadata = _stat_replaceable(path)
        # Until the file has the target's group, only its owner may open it.
        mode = 0o666 if metadata is None else metadata.st_mode & 0o600
        with (
            _remove_on_exit(temporary_path),
            open(
                temporary_path, "xb+", opener=lambda name, flags: os.open(name, flags, mode)
            ) as file,
        ):
            if metadata is not None:
                _copy_permissions(target, metadata, file.fileno())
            yield file, target
    except OSError as error:
        if error.filename not in (None, temporary_path, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _stat_replaceable(path: Path) -> os.stat_result | None:
    """Return the metadata of `path`, or None if it does not exist. Raise unless it is writable."""
    try:
        metadata = path.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(metadata.st_mode):
        error_code = errno.EISDIR if stat.S_ISDIR(metadata.st_mode) else errno.EINVAL
        raise OSError(error_code, "it is not a regular file")
    if not (metadata.st_mode & 0o222 and os.access(path, os.W_OK)):  # Root passes `access`.
        raise OSError(errno.EACCES, "it is read-only")
    return metadata


def _copy_permissions(target: Path, metadata: os.stat_result, descriptor: int) -> None:
    temporary_metadata, acl = os.fstat(descriptor), _read_acl(target)
    if temporary_metadata.st_gid != metadata.st_gid:
        try:
            os.fchown(descriptor, -1, metadata.st_gid)
        except OSError as error:
            # The group can change only if it has the same permissions as all other users.
            if acl or (metadata.st_mode >> 3 ^ metadata.st_mode) & 0o7:
                cause = f"its group {metadata.st_gid} cannot be preserved ({error.strerror})"
                raise OSError(error.errno, cause) from error
    if acl is not None:
        os.setxattr(descriptor, _ACL_ATTRIBUTE, acl)
    elif _read_acl(descriptor) is not None:  # It was inherited from the directory.
        os.removexattr(descriptor, _ACL_ATTRIBUTE)
    os.fchmod(descriptor, stat.S_IMODE(metadata.st_mode))
    if temporary_metadata.st_uid != metadata.st_uid:
        with suppress(OSError):  # Only root may change the owner.
            os.fchown(descriptor, metadata.st_uid, -1)


def _read_acl(file: Path | int) -> bytes | None:
    """Return the POSIX access control list, if the file has one and the platform is Linux."""
    with suppress(OSError, AttributeError):
        return os.getxattr(file, _ACL_ATTRIBUTE)
    return None


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, or when SIGTERM or SIGHUP ends the process.

    Only the main thread can set a signal handler, and an application's handler is not replaced.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    default_signals = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) is signal.SIG_DFL
    ]
    try:
        _temporary_paths[path] = os.getpid()
        for signal_number in default_signals:
            signal.signal(signal_number, _remove_and_terminate)
        yield
    finally:
        with suppress(OSError):  # It has been renamed, or was never created.
            path.unlink()
        del _temporary_paths[path]
        for signal_number in default_signals:
            signal.signal(signal_number, signal.SIG_DFL)


def _remove_and_terminate(signal_number: int, frame: FrameType | None) -> None:
    for path, pid in _temporary_paths.copy().items():
        if pid == os.getpid():
            with suppress(OSError):
                path.unlink()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)
    # The first process of a container ignores default actions.
    raise SystemExit(128 + signal_number)
