import itertools
import os
import stat

from scanner.wakeup import WakeupFd, wait_readable
from tests.helpers import interrupted


def test_it_is_one_pipe_that_is_readable_from_any_number_of_sets_until_one_clear():
    wakeup = WakeupFd()
    fds = [wakeup.fileno()]
    assert stat.S_ISFIFO(os.fstat(*fds).st_mode) and not os.get_inheritable(*fds)
    assert wait_readable(fds, 0) == []

    for _ in range(70_000):  # more than a pipe holds
        wakeup.set()
    assert wait_readable(fds, 0) == fds

    wakeup.clear()
    assert wait_readable(fds, 0) == []
    wakeup.close()
    assert wakeup.fileno() == -1 and not os.path.exists(f"/proc/self/fd/{fds[0]}")


def test_a_set_that_meets_a_close_never_writes_to_whoever_gets_the_number_next(tmp_path):
    def close_and_reuse():
        wakeup.close()
        files.append(os.open(tmp_path / "other", os.O_WRONLY | os.O_CREAT))

    files = []
    for line in itertools.count():
        wakeup = WakeupFd()
        _, handled = interrupted(wakeup.set, line, close_and_reuse)
        wakeup.close()
        wakeup.set()
        wakeup.clear()
        if not handled:
            break
        os.close(files.pop())

    assert (tmp_path / "other").read_bytes() == b""
