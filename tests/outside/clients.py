"""Clients and a server that Hatchway did not write. The first argument says which to run."""

import base64
import hashlib
import json
import os
import shutil
import socket
import ssl
import sys
from pathlib import Path

import jwt
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from playwright.sync_api import sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import ClientConnection, connect
from websockets.sync.server import ServerConnection, serve


def echo_server(port: str) -> None:
    def echo(client: ServerConnection) -> None:
        for message in client:
            client.send(message)

    with serve(echo, "127.0.0.1", int(port), max_size=None) as server:
        server.serve_forever()


def websockets(host: str, proxy_port: str, ca: str, token: str) -> None:
    def dial(credential: str) -> ClientConnection:
        return connect(
            f"wss://{host}:{proxy_port}/",
            sock=socket.create_connection(("127.0.0.1", int(proxy_port))),
            ssl=ssl.create_default_context(cafile=ca),
            additional_headers={"Hatchway-Token": credential},
            max_size=None,
        )

    with dial(token) as client:
        assert [extension.name for extension in client.protocol.extensions] == ["permessage-deflate"]
        messages: list[str | bytes] = ["héllo", b"", os.urandom(3_000_000)]
        for message in messages:
            client.send(message)
            assert client.recv(timeout=30) == message
        client.send(["in ", "three ", "fragments"])
        assert client.recv(timeout=30) == "in three fragments"
        assert client.ping().wait(30)
        client.close(4321, "done")
        assert client.close_code == 4321
    try:
        dial("wrong")
    except InvalidStatus as refusal:
        print(refusal.response.status_code)


def chromium(url: str, certificate: str, token: str, screenshot: str) -> None:
    key = x509.load_pem_x509_certificate(Path(certificate).read_bytes()).public_key()
    pin = base64.b64encode(hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[f"--ignore-certificate-errors-spki-list={pin.decode()}"]
        )
        page = browser.new_page()
        refused = page.goto(url)
        assert refused and refused.status == 401
        assert page.title() == "This sandbox is private"
        page.screenshot(path=screenshot)
        page.set_extra_http_headers({"Hatchway-Token": token})
        page.goto(url)
        page.wait_for_selector("#fetched")
        print(page.inner_text("#fetched"), page.evaluate("performance.getEntries()[0].nextHopProtocol"))


def pyjwt(control: str, ca: str, capability: str) -> None:
    keys = jwt.PyJWKClient(f"{control}/.well-known/jwks.json", ssl_context=ssl.create_default_context(cafile=ca))
    print(json.dumps(jwt.decode(capability, keys.get_signing_key_from_jwt(capability), algorithms=["EdDSA"])))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
