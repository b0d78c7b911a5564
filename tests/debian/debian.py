"""Debian 12, with its own packages, under its own systemd."""

import contextlib
import os
import signal
from pathlib import Path

from tests.functional.host import mount, overlay, unmount
from tests.helpers import ROOT, cannot_run

CLONE = "root/l2-scanner"


class Debian:
    """A host in a container. `stack` starts and runs its processes."""

    def __init__(self, stack, folder):
        if not (image := os.environ.get("DEBIAN_ROOT")):
            cannot_run("It needs the Debian tree that `tools/test -e debian` makes.")
        self.stack, self.root = stack, folder / "debian"
        self.cgroup = Path(f"/sys/fs/cgroup/l2-scanner-test-{os.getpid()}")
        self.root.mkdir()
        overlay(image, self.root, folder / "overlay")
        stack.run("git", "clone", "--quiet", ROOT, self.root / CLONE)
        (self.root / "etc/apt/apt.conf.d/yes").write_text('APT::Get::Assume-Yes "true";\n')

    def set(self, path, section, line):
        file = self.root / path
        before, header, after = file.read_text().partition(f"[{section}]\n")
        assert header and before[-1:] in ("", "\n")
        file.write_text(f"{before}{header}{line}\n{after}")

    def boot(self, *flags):
        mount("none", self.cgroup.parent, "cgroup2")
        self.cgroup.mkdir()
        in_cgroup = "sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.cgroup
        flags += "--boot", "--register=no", "--keep-unit", "--capability=CAP_NET_ADMIN"
        (self.stack.folder / "debian.out").write_text("")
        self.stack.spawn("debian", *in_cgroup, "systemd-nspawn", *flags, "-D", self.root)
        self.stack.until(lambda: "Multi-User System" in self.stack.log("debian"))

    def init(self):
        pid = self.stack.processes["debian"].pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with contextlib.suppress(FileNotFoundError):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    return child
        return None

    def run(self, script, folder="root"):
        enter = "nsenter", "--all", "--target", self.init(), "env", "-i", "HOME=/root"
        path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        return self.stack.run(*enter, path, "sh", "-ec", f"cd /{folder}\n{script}")

    def pip_install(self, commit="HEAD"):
        """Install that commit under /usr/local."""
        archive = self.root / "root/source.tar.gz"
        self.stack.run("git", "archive", "--prefix=source/", "--output", archive, commit)
        self.run("pip install --break-system-packages --no-index --no-build-isolation ./source.*")

    def close(self):
        if "debian" in self.stack.processes:
            os.kill(int(self.init()), signal.SIGKILL)
            self.stack.processes.pop("debian").wait()
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                os.rmdir(folder)
            unmount(self.cgroup.parent)
