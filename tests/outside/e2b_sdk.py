"""The stock Python SDK, sync and async, against the Hatchway that the environment names."""

import asyncio
import inspect
import io
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import e2b
import pyqwest

NAME = 'd/-a "b" é🙂+%20.bin'
BYTES = bytes(at % 251 for at in range(300_000))
WEB = pyqwest.SyncClient(pyqwest.SyncHTTPTransport(tls_include_system_certs=True))


async def done(result: Any) -> Any:
    """Lets one test drive both SDKs."""
    return await result if inspect.isawaitable(result) else result


async def until(holds: Callable[[], Awaitable[Any] | Any], wanted: Any = True) -> None:
    deadline = time.monotonic() + 60
    while (found := await done(holds())) != wanted:
        assert time.monotonic() < deadline, f"gave up waiting for {wanted!r}, with {found!r}"
        await asyncio.sleep(0.05)


@contextmanager
def raises(kind: type[Exception], words: str = "") -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def pieces(sandbox: Any, *each: bytes) -> Iterator[bytes] | AsyncIterator[bytes]:
    async def asynchronously() -> AsyncIterator[bytes]:
        for piece in each:
            yield piece

    return asynchronously() if isinstance(sandbox, e2b.AsyncSandbox) else iter(each)


async def stream_input(sandbox: Any, module: Any, pid: int, *each: bytes) -> None:
    if isinstance(sandbox, e2b.Sandbox):
        module.stream_input(pid, each)
        return
    async with await done(module.stream_input(pid)) as stream:
        for piece in each:
            await done(stream.send(piece))


async def commands(sandbox: Any, move: Callable[[], Any]) -> None:
    run = sandbox.commands.run
    result = await done(run(r"echo $GIVEN $OWN; pwd; printf 'é\377' >&2", envs={"OWN": "own"}, cwd="/tmp"))
    assert (result.stdout, result.stderr, result.exit_code) == ("given own\n/tmp\n", "é\ufffd", 0), result
    assert (await done(run("seq 1500000"))).stdout == "".join(f"{number}\n" for number in range(1, 1500001))
    with raises(e2b.CommandExitException, "code 3"):
        await done(run("exit 3"))
    with raises(e2b.TimeoutException):
        await done(run("sleep 98765", timeout=0.5))
    await until(sandbox.commands.list, [])
    with raises(e2b.AuthenticationException, "no-such-user"):
        await done(run("true", user="no-such-user"))
    with raises(e2b.InvalidArgumentException, "/absent"):
        await done(run("true", cwd="/absent"))

    cat = await done(run("cat", background=True, stdin=True))
    assert [(it.pid, it.args[-1]) for it in await done(sandbox.commands.list())] == [(cat.pid, "cat")]
    await done(sandbox.commands.send_stdin(cat.pid, "before "))
    move()
    second = await done(sandbox.commands.connect(cat.pid))
    await done(cat.send_stdin("after "))
    await stream_input(sandbox, sandbox.commands, cat.pid, b"in ", b"pieces")
    await done(sandbox.commands.close_stdin(cat.pid))
    assert (await done(cat.wait())).stdout == "before after in pieces"
    assert (await done(second.wait())).stdout.endswith("after in pieces")

    sleeper = await done(run("sleep 98765", background=True))
    await done(sleeper.disconnect())
    assert await done(sandbox.commands.kill(sleeper.pid))
    await until(lambda: sandbox.commands.kill(sleeper.pid), False)
    with raises(e2b.NotFoundException):
        await done(sandbox.commands.connect(sleeper.pid))


async def pty(sandbox: Any) -> None:
    screen = bytearray()
    is_async = isinstance(sandbox, e2b.AsyncSandbox)
    early, late = ({"on_data": screen.extend}, {}) if is_async else ({}, {"on_pty": screen.extend})
    shell = await done(sandbox.pty.create(e2b.PtySize(rows=24, cols=80), **early))
    await done(shell.disconnect())
    again = await done(sandbox.pty.connect(shell.pid, **early))
    await done(sandbox.pty.resize(shell.pid, e2b.PtySize(rows=31, cols=101)))
    await done(sandbox.pty.send_stdin(shell.pid, b"stty size; "))
    await stream_input(sandbox, sandbox.pty, shell.pid, b"echo $TERM; ", b"exit 7\n")
    with raises(e2b.CommandExitException, "code 7"):
        await done(again.wait(**late))
    assert b"31 101\r\nxterm-256color" in screen, screen
    doomed = await done(sandbox.pty.create(e2b.PtySize(rows=24, cols=80), **early))
    assert await done(sandbox.pty.kill(doomed.pid))
    with raises(e2b.CommandExitException):
        await done(doomed.wait())


async def files(sandbox: Any) -> None:
    files, events = sandbox.files, list[Any]()
    assert [await done(files.make_dir("d")), await done(files.make_dir("d"))] == [True, False]
    is_async = isinstance(sandbox, e2b.AsyncSandbox)
    watch = await done(files.watch_dir("d", recursive=True, **({"on_event": events.append} if is_async else {})))
    for data, options in [
        (BYTES, {}),
        (BYTES, {"gzip": True}),
        (io.BytesIO(BYTES), {}),
        (pieces(sandbox, BYTES[:7], BYTES[7:]), {}),
    ]:
        assert (await done(files.write(NAME, data, **options))).path.endswith(NAME)
        assert await done(files.read(NAME, format="bytes", gzip=bool(options))) == BYTES
    several = {"d/e/one": "1", "d/empty": "", 'd/two "é\\"': "2", "d/three": "3"}
    await done(files.write_files([{"path": path, "data": data} for path, data in several.items()]))
    assert {path: await done(files.read(path)) for path in several} == several
    stream = await done(files.read(NAME, format="stream"))
    assert b"".join([piece async for piece in stream] if is_async else stream) == BYTES

    assert len(await done(files.list("d", depth=2))) == 6
    info = await done(files.get_info(NAME))
    assert (info.size, info.type, info.permissions, info.mode) == (len(BYTES), e2b.FileType.FILE, "-rw-r--r--", 0o644)
    await done(sandbox.commands.run("ln -s e d/link; chmod 600 d/empty"))
    link = await done(files.get_info("d/link"))
    assert (link.type, link.symlink_target_type) == (e2b.FileType.SYMLINK, e2b.FileType.DIR)
    assert (await done(files.rename("d/three", "d/f/four"))).name == "four"
    await done(files.remove("d/f"))
    assert [await done(files.exists(path)) for path in ["d/f/four", "d/e"]] == [False, True]
    for call in [files.read, files.get_info, files.list, lambda path: files.rename(path, "other")]:
        with raises(e2b.FileNotFoundException, "absent"):
            await done(call("absent"))
    with raises(e2b.InvalidArgumentException):
        await done(files.read("d"))

    def unseen() -> set[str]:
        events.extend([] if is_async else watch.get_new_events())
        seen = {f"{event.type.value} {event.name}" for event in events}
        return {"write three", "create e/one", "chmod empty", "rename three", "remove f"} - seen

    await until(unseen, set())
    await done(watch.stop())

    assert WEB.post(sandbox.upload_url("signed é"), content=b"by URL").status == 200
    url = sandbox.download_url("signed é", use_signature_expiration=600)
    assert WEB.get(url).content == b"by URL"
    for wrong in [
        url.replace("signed", "d%2Fempty"),
        url + "&path=d%2Fempty",
        url + "&username=root",
        url.replace("expiration=", "expiration=1"),
        sandbox.download_url("signed é", use_signature_expiration=-5),
        sandbox.upload_url("signed é"),
    ]:
        assert WEB.get(wrong).status in (400, 401), wrong
    assert WEB.post(url, content=b"overwritten").status == 401
    await done(files.remove("d"))


async def lifecycle(kind: Any, hatchway: str) -> None:
    label = {"by": f"{kind.__name__} & co=%41"}
    sandbox = await done(kind.create("my-template", envs={"GIVEN": "given"}, metadata=label))
    own = sandbox.sandbox_id
    await commands(sandbox, lambda: subprocess.run([hatchway, "sandbox", "move", own], check=True, stdout=sys.stderr))
    await pty(sandbox)
    await files(sandbox)

    serve = f"exec {sys.executable} -m http.server 3000"
    public = await done(kind.create(network={"allow_public_traffic": True}, metadata=label))
    for each, status in [(sandbox, 401), (public, 200)]:
        await done((await done(each.commands.run(serve, background=True))).disconnect())
        url, token = f"https://{each.get_host(3000)}/", {"E2B-Traffic-Access-Token": each.traffic_access_token}
        await until(lambda url=url, token=token: WEB.get(url, headers=token).status, 200)  # type: ignore[misc]
        assert WEB.get(url).status == status

    pages, found = kind.list(query=e2b.SandboxQuery(metadata=label), limit=1), list[Any]()
    while pages.has_next:
        found += await done(pages.next_items())
    assert [(it.sandbox_id, it.template_id) for it in found] == [(public.sandbox_id, "base"), (own, "my-template")]
    await done(sandbox.set_timeout(1000))
    assert abs((await done(sandbox.get_info())).end_at.timestamp() - time.time() - 1000) < 60
    await done(public.set_timeout(1))
    await until(public.is_running, False)

    assert [await done(call()) for call in [sandbox.pause, sandbox.pause, sandbox.is_running]] == [True, False, False]
    paused = kind.list(query=e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED], metadata=label))
    assert [it.sandbox_id for it in await done(paused.next_items())] == [own]
    resumed = await done(kind.connect(own))
    assert [await done(resumed.files.read("signed é")), len(await done(resumed.commands.list()))] == ["by URL", 1]
    dozing = await done(kind.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True}))

    async def state() -> Any:
        return (await done(dozing.get_info())).state

    await until(state, e2b.SandboxState.PAUSED)
    assert (await done(dozing.commands.run("echo woken"))).stdout == "woken\n"

    for option, value in [("allow_internet_access", False), ("cpu_count", 4), ("network", {"deny_out": ["0.0.0.0/0"]})]:
        with raises(e2b.SandboxException, "cannot honour"):
            await done(kind.create(**{option: value}))
    with raises(e2b.SandboxException, "does not serve"):
        await done(sandbox.create_snapshot())
    with raises(e2b.AuthenticationException):
        await done(kind.create(api_key="hwk_wrong"))
    assert [await done(call()) for call in [sandbox.kill, sandbox.kill, sandbox.is_running]] == [True, False, False]
    with raises(e2b.SandboxNotRunningException):
        await done(sandbox.commands.run("true"))
    with raises(e2b.SandboxNotFoundException):
        await done(kind.connect(own))


async def in_a_vm(kind: Any, own: str) -> None:
    sandbox = await done(kind.connect(own))
    await commands(sandbox, lambda: None)
    await pty(sandbox)
    await files(sandbox)

    run, write, read = sandbox.commands.run, sandbox.files.write, sandbox.files.read
    assert (await done(run("id -un; id -G; pwd", user="user"))).stdout == "user\n1000 50\n/home/user\n"
    written = await done(write("own/file", "text", user="user"))
    assert (written.path, (await done(sandbox.files.get_info(written.path))).owner) == ("/home/user/own/file", "user")
    await done(run("echo secret > /tmp/private; chmod 600 /tmp/private"))
    for call, arguments in [(read, ["/tmp/private"]), (write, ["/etc/passwd", ""])]:
        with raises(e2b.SandboxException, "ermission denied"):
            await done(call(*arguments, user="user"))
    assert await done(read("/tmp/private")) == "secret\n"

    await done(write("/small/file", "old"))
    with raises(e2b.NotEnoughSpaceException, "/small/file"):
        await done(write("/small/file", os.urandom(3_000_000)))
    assert (await done(run("ls -A /small; cat /small/file"))).stdout == "file\nold"


if __name__ == "__main__":
    for sdk in [e2b.Sandbox, e2b.AsyncSandbox]:
        asyncio.run(globals()[sys.argv[1]](sdk, *sys.argv[2:]))
    print("passed")
