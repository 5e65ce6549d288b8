"""A small orchestrator for Hatchway, on the standard library alone.

A guest process stands in for a VM, and stopping it stands in for a snapshot. Sandboxes share this machine's network.
Set HATCHWAY_URL, HATCHWAY_CA and HATCHWAY_API_KEY (an orchestrator's), and put `hatchway` on the PATH.
SIGUSR1 takes a checkpoint of every sandbox.
"""

import base64
import hmac
import json
import os
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]

HATCHWAY = os.path.realpath(shutil.which("hatchway") or sys.exit("hatchway is not on the PATH"))
URL, KEY = os.environ["HATCHWAY_URL"], os.environ.pop("HATCHWAY_API_KEY").strip()
TLS = ssl.create_default_context(cafile=os.environ["HATCHWAY_CA"])
SOCKETS = tempfile.TemporaryDirectory()


def call(method: str, path: str, body: Json | None = None) -> Json:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"{URL}/v1/{path}", data, {"Authorization": f"Bearer {KEY}"}, method=method)
    try:
        with urllib.request.urlopen(request, context=TLS) as response:
            answer: Json = json.load(response)
            return answer
    except urllib.error.HTTPError as refusal:
        raise RuntimeError(json.load(refusal)["detail"]) from None


def start(*arguments: str) -> subprocess.Popen[bytes]:
    """Starts a guest or a bridge. Each prints one line when it is ready."""
    process = subprocess.Popen([HATCHWAY, *arguments], stdout=subprocess.PIPE)
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"the {arguments[0]} did not start")
    return process


class Vm:
    """One launch of a VMM, with its bridge."""

    def __init__(self, sandbox: Json) -> None:
        self.activation = secrets.token_hex(8)
        vsock, self.bridge = (f"{SOCKETS.name}/{self.activation}.{kind}" for kind in ("vsock", "bridge"))
        self.vmm = start("guest", f"--socket={vsock}", "--", *sandbox["spec"].get("command", []))
        beside = [f"--socket={self.bridge}", f"--vsock={vsock}", f"--vmm-pid={self.vmm.pid}"]
        self.bridge_process = start("bridge", f"--sandbox={sandbox['id']}", f"--activation={self.activation}", *beside)

    def snapshot(self) -> None:
        self.vmm.send_signal(signal.SIGSTOP)

    def restore(self) -> None:
        self.vmm.send_signal(signal.SIGCONT)

    def destroy(self) -> None:
        self.vmm.terminate()
        self.restore()
        self.vmm.wait()
        self.bridge_process.wait()


vms: dict[str, Vm] = {}
one_at_a_time = threading.Lock()


def register(sandbox: Json, worker: str | None) -> None:
    """The VM must be running, since its worker greets the guest before it acknowledges."""
    vm = vms[sandbox["id"]]
    vm.restore()
    workers = (each["name"] for each in call("GET", "receivers")["items"] if each["role"] == "netgtw")
    registration = {
        "replaces": sandbox["generation"],
        "worker": worker or next(name for name in workers if name != sandbox["worker"]),
        "substrate": "process",
        "activation": vm.activation,
        "endpoint": {"bridge_socket": vm.bridge, "bridge_user": os.getuid(), "vmm_executable": HATCHWAY},
    }
    call("POST", f"sandboxes/{sandbox['id']}/executions", registration)


def carry_out(ask: str, sandbox_id: str, worker: str | None = None) -> None:
    with one_at_a_time:
        # As it is now: a call may be a repeat, or have waited behind another.
        sandbox = call("GET", f"sandboxes/{sandbox_id}")
        execution = f"sandboxes/{sandbox_id}/executions/{sandbox['generation']}"
        running = sandbox["state"] == "running"
        if ask in ("pause", "move", "checkpoint") and running:
            call("POST", f"{execution}/drain")
            vms[sandbox_id].snapshot()

        if ask == "pause":
            call("POST", f"{execution}/retire", {"state": "paused"})
        elif ask == "checkpoint" and running:
            register(sandbox, sandbox["worker"])
        elif ask == "move":
            try:
                register(sandbox, worker)
            except RuntimeError:
                register(sandbox, sandbox["worker"])  # Aborts the move, and resumes what was parked.
                raise
        elif ask in ("restart", "delete") and sandbox_id in vms:
            call("POST", f"{execution}/retire", {"state": "paused" if ask == "restart" else "stopped"})
            vms.pop(sandbox_id).destroy()

        if ask == "restart" or (ask in ("create", "wake") and not running):
            if sandbox_id not in vms:
                vms[sandbox_id] = Vm(sandbox)
            register(sandbox, None)


class Webhook(BaseHTTPRequestHandler):
    key = b""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call_id, sent = self.headers.get("Webhook-Id", ""), self.headers.get("Webhook-Timestamp", "0")
        expected = b"v1," + base64.b64encode(hmac.digest(self.key, f"{call_id}.{sent}.".encode() + body, "sha256"))
        signed = hmac.compare_digest(expected, self.headers.get("Webhook-Signature", "").encode())
        status, answer = 401, "the signature is wrong"
        if signed and abs(time.time() - int(sent)) < 300:
            asked = json.loads(body)
            try:
                carry_out(asked["ask"], asked["sandbox"]["id"], asked["worker"])
                status, answer = 200, ""
            except RuntimeError as error:
                status, answer = 409, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer.encode())


def restart_what_crashes() -> None:
    position = 0
    while True:
        events = call("GET", f"events?wait=true&after={position}")
        position = events["position"]
        for event in events["items"]:
            ours = event["kind"] == "vmm_exited" and event["sandbox"] in vms
            if ours and call("GET", f"sandboxes/{event['sandbox']}")["generation"] == event["generation"]:
                carry_out("restart", event["sandbox"])


def checkpoint_all(*_: object) -> None:
    for sandbox_id in list(vms):
        carry_out("checkpoint", sandbox_id)


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
    secret = call("PUT", "webhook", {"url": f"http://127.0.0.1:{server.server_port}/"})["secret"]
    Webhook.key = base64.b64decode(secret.removeprefix("whsec_"))
    signal.signal(signal.SIGUSR1, checkpoint_all)
    for work in (server.serve_forever, restart_what_crashes):
        threading.Thread(target=work, daemon=True).start()
    print(json.dumps({"webhook": server.server_port}), flush=True)
    try:
        while True:
            time.sleep(0.1)
    except KeyboardInterrupt:
        for vm in vms.values():
            vm.destroy()


if __name__ == "__main__":
    main()
