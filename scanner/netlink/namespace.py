"""Entering a network namespace, and making a throwaway one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, Union

from scanner.core.errors import ConfigError, ScannerError
from scanner.core.text import describe, printable
from scanner.wakeup import unpatched

T = TypeVar("T")
Netns = Union[str, "os.PathLike[str]", None]

CLONE_NEWNS = 0x00020000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
OWN = "/proc/thread-self/ns/net"


def require_linux() -> None:
    platform: str = sys.platform
    if platform != "linux":
        raise ScannerError(f"l2-scanner needs Linux's netlink, and this system is {platform}")


def libc(function: str, *args: Any) -> None:
    """Make a system call that `os` lacks before Python 3.12."""
    import ctypes  # here, as scanning our own namespace never needs it

    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def path_of(netns: str | os.PathLike[str]) -> str:
    name = os.fspath(netns)
    return name if "/" in name else f"/var/run/netns/{name}"


def anchored(netns: Netns) -> Netns:
    """Return `netns` in a form that a later change of directory leaves alone."""
    if netns is None or os.path.isabs(path_of(netns)):
        return netns
    return os.path.join(os.getcwd(), netns)


def inside(netns: Netns, action: Callable[[], T]) -> T:
    """Run `action` in a namespace given by name or path; None is the caller's."""
    require_linux()
    if netns is None:
        return action()
    label, path = f'network namespace "{printable(os.fspath(netns))}"', path_of(netns)
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, ValueError):
        raise ConfigError(f"{label} does not exist") from None
    except OSError as error:
        raise ScannerError(f"cannot open {label}: {describe(error)}") from None

    def enter_and_act() -> T:
        try:
            libc("setns", fd, CLONE_NEWNET)
        except PermissionError:
            raise ScannerError(f"entering {label} needs root or CAP_SYS_ADMIN") from None
        except OSError:
            raise ConfigError(f'"{printable(path)}" is not a network namespace') from None
        return action()

    try:
        if os.path.samestat(os.fstat(fd), os.stat(OWN)):
            return action()
        return _on_spare_thread(enter_and_act)
    finally:
        os.close(fd)


def unshare(flags: int = 0) -> None:
    """Move the calling thread into a new, empty network namespace.

    Without the privilege for that, the process becomes root of a new user
    namespace too, which the kernel allows only while it has a single thread.
    """
    require_linux()
    uid, gid = os.geteuid(), os.getegid()
    try:
        try:
            libc("unshare", CLONE_NEWNET | flags)
        except PermissionError:
            libc("unshare", CLONE_NEWUSER | CLONE_NEWNET | flags)
            files = {"setgroups": "deny", "uid_map": f"0 {uid} 1", "gid_map": f"0 {gid} 1"}
            for name, text in files.items():
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)
    except OSError as error:
        raise ScannerError(
            f"cannot make a network namespace ({describe(error)}): "
            "run as root, or allow unprivileged user namespaces"
        ) from None


def _on_spare_thread(action: Callable[[], T]) -> T:
    # setns() moves a whole kernel thread, and there may be no right to come back.
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(action())
        except Exception as error:
            errors.append(error)

    thread = unpatched("threading").Thread(target=run, name="l2-scanner-netns")
    thread.start()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]
