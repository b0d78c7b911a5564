"""A small Nova and Keystone on loopback: a recorder, and the faults that the real ones lack."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeNova(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.events = []  # (port, "plugged" or "unplugged"), as accepted
        self.times = []
        self.requests = 0
        self.token = None  # any token is good until Keystone is asked for one
        self.codes = {}  # server -> the code of its events
        self.fault = lambda events: None  # or a status, "drop", "page" or "proxy"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the look-up of its own name
        self.server_address = self.socket.getsockname()
        self.server_port = self.server_address[1]

    def of(self, port):
        return [name for tag, name in list(self.events) if tag == port]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that timed out


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._answer(404, {})

    def do_POST(self):
        nova = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/auth/tokens"):
            self._issue_token()
            return
        nova.requests += 1
        fault = nova.fault(body["events"])
        if fault == "drop":
            self.connection.shutdown(socket.SHUT_RDWR)
        elif fault:
            status = {"page": 200, "proxy": 400}.get(fault, fault)
            self._answer(status, {"badRequest" if fault == 400 else "message": "trouble"})
        elif nova.token not in (None, self.headers["X-Auth-Token"]):
            self._answer(401, {})
        else:
            for event in body["events"]:
                event["code"] = nova.codes.get(event["server_uuid"], 200)
                if event["code"] == 200 and event["name"].endswith("plugged"):
                    nova.times.append(time.monotonic())
                    nova.events.append((event["tag"], event["name"].rpartition("-")[2]))
            self._answer(207 if any(e["code"] != 200 for e in body["events"]) else 200, body)

    def _issue_token(self):
        nova = self.server
        nova.token = f"secret-token-{nova.requests}"
        endpoints = [{"interface": "internal", "url": f"{nova.url}/v2.1", "region_id": "one"}]
        catalog = [{"type": "compute", "endpoints": endpoints}]
        token = {"expires_at": "2999-01-01T00:00:00Z", "methods": ["password"], "catalog": catalog}
        self._answer(201, {"token": token}, {"X-Subject-Token": nova.token})

    def _answer(self, status, body, headers=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def nova_section(nova, password="hunter2"):
    return (
        f"[nova]\nauth_type = v3password\nauth_url = {nova.url}/v3\nusername = scanner\n"
        f"password = {password}\nuser_domain_id = default\nproject_id = service\n"
    )
