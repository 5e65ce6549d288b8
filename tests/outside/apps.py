"""Real apps in Chromium, and a gRPC client and server. The first argument says which to run."""

import base64
import hashlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import BrowserContext, Page, expect, sync_playwright

expect.set_options(timeout=60_000)


def hatchway(*words: str) -> str:
    return subprocess.run([os.environ["PROGRAM"], *words], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def browser() -> Iterator[BrowserContext]:
    certificate = x509.load_pem_x509_certificate(Path(os.environ["HATCHWAY_DIR"], "tls/cert.pem").read_bytes())
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    pin = f"--ignore-certificate-errors-spki-list={base64.b64encode(hashlib.sha256(key).digest()).decode()}"
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[pin])
        yield chromium.new_context(viewport={"width": 1000, "height": 560})


def photograph(page: Page, name: str) -> None:
    page.screenshot(path=Path(os.environ["SCREENSHOTS"], f"{name}.png"))


def closed_sockets(page: Page) -> list[str]:
    closed: list[str] = []
    page.on("websocket", lambda socket: socket.on("close", lambda socket: closed.append(socket.url)))
    return closed


def vite(link: str, project: str) -> None:
    def say(words: str) -> None:
        Path(project, "main.js").write_text(f"document.body.innerHTML = '<h1>{words}</h1>'; import.meta.hot.accept()")

    Path(project, "index.html").write_text("<title>Vite</title><body><script type=module src=main.js></script>")
    say("first")
    with browser() as context:
        page = context.new_page()
        closed = closed_sockets(page)
        page.goto(link)
        expect(page.locator("h1")).to_have_text("Waiting for the app")
        photograph(page, "waiting")
        with page.expect_console_message(lambda message: "[vite] connected" in message.text, timeout=60_000):
            Path(project, "go").touch()
        expect(page.locator("h1")).to_have_text("first")
        assert "hatchway_token" not in page.url
        page.evaluate("window.kept = true")
        for words in ["changed after one move", "changed after another"]:
            hatchway("sandbox", "move", "real")
            say(words)
            expect(page.locator("h1")).to_have_text(words)
        assert page.evaluate("window.kept") and not closed
        photograph(page, "vite")


def jupyter(link: str, project: str) -> None:
    cell: dict[str, Any] = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "id": str(at), "source": source} for at, source in enumerate(["kept = 6 * 7; kept", "kept + 1"])]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    Path(project, "a.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 5})
    )
    with browser() as context:
        page = context.new_page()
        closed = closed_sockets(page)
        page.goto(link.replace("/?", "/lab/tree/a.ipynb?"))
        expect(page.get_by_text("| Idle")).to_be_visible()
        for at, answer in enumerate(["42", "43"]):
            closed.clear()
            hatchway("sandbox", "move", "real")
            page.locator(".jp-Notebook .jp-InputArea-editor").nth(at).click()
            page.keyboard.press("Shift+Enter")
            expect(page.locator(".jp-OutputArea-output").nth(at)).to_have_text(answer)
        assert not closed, closed
        photograph(page, "jupyter")


def site(html: str) -> str:
    class Answer(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{html}".encode())

    server = ThreadingHTTPServer(("127.0.0.1", 0), Answer)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def framed(link: str) -> None:
    listed, other = (site(f"<h1>{name} site</h1><iframe src='{link}'></iframe>") for name in ["A listed", "Another"])
    hatchway("sandbox", "update", "real", "--origin", listed)
    with browser() as context:
        page = context.new_page()
        page.goto(listed)
        expect(page.frame_locator("iframe").locator("body")).to_have_text("real")
        assert page.frames[1].evaluate("fetch('/', {method: 'POST'}).then(answer => answer.text())") == "real"
        photograph(page, "frame-listed")
        page.goto(other)
        assert page.frames[1].url.startswith("chrome-error:"), page.frames[1].url
        photograph(page, "frame-other")
        page.goto(link.split("?")[0])
        expect(page.locator("h1")).to_have_text("This sandbox is private")
        photograph(page, "private")
        hatchway("sandbox", "update", "real", "--wake", "never")
        hatchway("sandbox", "pause", "real")
        page.emulate_media(color_scheme="dark")
        page.goto(link)
        expect(page.locator("h1")).to_have_text("Not available right now")
        photograph(page, "paused")


ATTEMPTS = """async victim => {
    const attempt = promise => promise.then(answer => answer, () => null)
    const loaded = element => new Promise((resolve, reject) => {
        document.body.appendChild(Object.assign(element, {onload: () => resolve(true), onerror: reject}))
    })
    const make = (tag, properties) => Object.assign(document.createElement(tag), properties)
    const read = (path, options) => attempt(fetch(victim + path, options).then(answer => answer.ok && answer.text()))
    await attempt(fetch(victim + '/once/real/fetch/1', {method: 'POST', mode: 'no-cors', credentials: 'include'}))
    const sink = make('iframe', {name: 'sink'})
    await loaded(sink)
    const form = make('form', {method: 'POST', action: victim + '/once/real/form/1', target: 'sink'})
    document.body.appendChild(form).submit()
    await new Promise(resolve => sink.onload = resolve)
    sink.remove()
    await loaded(make('iframe', {src: victim + '/'}))
    return {
        read: !!await read('/', {credentials: 'include'}),
        cached: !!await read('/say?shared', {cache: 'force-cache', credentials: 'include'}),
        script: !!await attempt(loaded(make('script', {src: victim + '/say?shared'}))),
        socket: await new Promise(resolve => Object.assign(new WebSocket(victim.replace('http', 'ws') + '/echo'), {
            onopen: () => resolve(true), onerror: () => resolve(false),
        })),
    }
}"""


def siblings(victim_link: str, attacker_link: str, is_listed: str) -> None:
    victim, attacker = (link.split("/?")[0] for link in [victim_link, attacker_link])
    if is_listed == "true":
        hatchway("sandbox", "update", "real", "--origin", attacker)
    with browser() as context:
        own, other = context.new_page(), context.new_page()
        own.goto(victim_link)
        other.goto(attacker_link)
        # Something that the app lets anyone read, and that the browser keeps.
        shared = "HTTP/1.1 200 OK|Content-Type: text/javascript|Cache-Control: max-age=999|Content-Length: 1|"
        shared += f"Access-Control-Allow-Origin: {attacker}|Access-Control-Allow-Credentials: true||1"
        say = "say => fetch('/say?shared', {headers: {'x-say': say}}).then(answer => answer.text())"
        assert own.evaluate(say, shared) == "1"
        done = other.evaluate(ATTEMPTS, victim)
        done["frame"] = not other.frames[1].url.startswith("chrome-error:")

        cookies = [cookie["value"] for cookie in context.cookies(victim)]
        forged = f"__Host-hatchway={attacker_link.split('=')[1]}; Domain=hatchway.localhost; Path=/; Secure"
        for cookie in [forged, f"={forged}", f"{forged}; SameSite=None; Partitioned"]:
            other.evaluate("cookie => document.cookie = cookie", cookie)
        spoil = (
            f'HTTP/1.1 204 OK|Set-Cookie: {forged}|Set-Cookie: a=1; Domain=hatchway.localhost|Clear-Site-Data: "*"||'
        )
        other.evaluate(say, spoil)
        assert [cookie["value"] for cookie in context.cookies(victim)] == cookies
        assert own.evaluate("fetch('/').then(answer => answer.text())") == "real"
        for path in ["//evil.example/", "/\\evil.example/", "/%09/evil.example", "/..//evil.example"]:
            own.goto(victim_link.replace("/?", f"{path}?"))
            assert own.url.startswith(victim + "/") and "hatchway_token" not in own.url, own.url
        print(" ".join(sorted(name for name, succeeded in done.items() if succeeded)))


def grpc_server(port: str) -> None:
    ended: queue.Queue[bytes] = queue.Queue()

    def unary(request: bytes, context: Any) -> bytes:
        context.set_trailing_metadata([("x-sum", "42"), ("x-raw-bin", b"\0\xff")])
        if request == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such thing: é")
        if request == b"metadata":
            return " ".join(key for key, _ in context.invocation_metadata()).encode()
        return ended.get(timeout=60) if request == b"ended" else request

    def stream(requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        context.add_callback(lambda: ended.put(b"yes"))
        yield b"deadline" if context.time_remaining() < 1e6 else b"none"
        yield from requests

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Stream": grpc.stream_stream_rpc_method_handler(stream),
    }
    server = grpc.server(ThreadPoolExecutor(8), [grpc.method_handlers_generic_handler("Test", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def grpc_client(proxy: str, host: str, token: str) -> None:
    trust = grpc.ssl_channel_credentials(Path(os.environ["HATCHWAY_DIR"], "ca.pem").read_bytes())
    channel = grpc.secure_channel(proxy, trust, [("grpc.default_authority", host), ("grpc.enable_http_proxy", 0)])
    unary, stream = channel.unary_unary("/Test/Unary"), channel.stream_stream("/Test/Stream")
    metadata = [("hatchway-token", token), ("x-own", "1")]

    def failure(call: Any) -> tuple[Any, str]:
        return call.exception().code(), call.exception().details()

    large = os.urandom(3_000_000)
    answer, call = unary.with_call(large, metadata=metadata)
    assert answer == large and dict(call.trailing_metadata()) == {"x-sum": "42", "x-raw-bin": b"\0\xff"}
    seen = unary(b"metadata", metadata=metadata)
    assert b"x-own" in seen and b"hatchway" not in seen
    assert failure(unary.future(b"fail", metadata=metadata)) == (grpc.StatusCode.NOT_FOUND, "no such thing: é")
    assert failure(unary.future(b""))[0] == grpc.StatusCode.UNAUTHENTICATED

    for ending, timeout in [("finish", None), ("cancel", None), ("expire", 2)]:
        requests: queue.Queue[bytes | None] = queue.Queue()
        call = stream(iter(requests.get, None), metadata=metadata, timeout=timeout)
        assert next(call) == (b"deadline" if timeout else b"none")
        for message in [b"before", b"after"] if ending == "finish" else []:
            requests.put(message)
            assert next(call) == message
            hatchway("sandbox", "move", "real")
        if ending == "finish":
            requests.put(None)
        elif ending == "cancel":
            call.cancel()
        codes = {"finish": "OK", "cancel": "CANCELLED", "expire": "DEADLINE_EXCEEDED"}
        assert (list(call) if ending == "finish" else []) == [] and call.code().name == codes[ending]
        assert unary(b"ended", metadata=metadata) == b"yes"
        requests.put(None)


if __name__ == "__main__":
    signal.alarm(180)
    globals()[sys.argv[1]](*sys.argv[2:])
