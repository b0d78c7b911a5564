"""Runs under user-mode-linux, and does there what the tests ask for."""

import contextlib
import os
import select
import socket
import subprocess
import threading
from multiprocessing.managers import BaseManager
from pathlib import Path

from scanner.cli.demo.links import LinkMaker

OUTSIDE, INSIDE = "192.0.2.1", "192.0.2.2"
PORT = 7000


class Hands(LinkMaker):
    """The hypervisor and the operator."""

    def find(self, name):
        return self.writer.find(name)

    def read(self, path):
        return Path(path).read_text()

    def write(self, path, text):
        Path(path).write_text(text)

    def run(self, *command):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def shell(self, script):
        return self.run("sh", "-ec", script)

    def relay(self, tap, port):
        """Carry a tap's frames to and from a UDP port outside."""
        sock = socket.socket(type=socket.SOCK_DGRAM)
        sock.bind((INSIDE, port))
        sock.connect((OUTSIDE, port))
        ends = self.open_tap(tap), sock.detach()
        threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(tap, sock):
    other = {tap: sock, sock: tap}
    with contextlib.suppress(OSError):  # the tap is deleted
        while True:
            for source in select.select([tap, sock], [], [])[0]:
                frame = os.read(source, 2048)
                with contextlib.suppress(OSError):  # the tap is down
                    os.write(other[source], frame)


def _start(command, log):
    with open(log, "a") as file:
        return subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)


class Remote(BaseManager):
    def __init__(self):
        super().__init__((INSIDE, PORT), authkey=b"tests")


Remote.register("hands", Hands)
Remote.register("process", _start)

if __name__ == "__main__":
    Remote().get_server().serve_forever()
