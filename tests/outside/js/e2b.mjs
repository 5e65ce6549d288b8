// The stock JavaScript SDK, against the `up` that the environment names.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import * as e2b from "e2b";

const { Sandbox } = e2b;
const hatchway = (...words) => execFileSync(process.argv[2], words);

async function until(holds) {
  for (let tries = 0; !(await holds()); tries++) {
    assert(tries < 1200, `gave up waiting until ${holds}`);
    await sleep(50);
  }
}

async function commands({ commands, sandboxId }) {
  const result = await commands.run("echo $GIVEN $OWN; pwd; echo é >&2", { envs: { OWN: "own" }, cwd: "/tmp" });
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ["given own\n/tmp\n", "é\n", 0]);
  await assert.rejects(commands.run("exit 3"), (error) => error instanceof e2b.CommandExitError && error.exitCode === 3);
  await assert.rejects(commands.run("sleep 98765", { timeoutMs: 500 }), e2b.TimeoutError);
  await until(async () => (await commands.list()).length === 0);
  await assert.rejects(commands.run("true", { user: "no-such-user" }), e2b.AuthenticationError);

  let heard = "";
  const cat = await commands.run("cat", { background: true, stdin: true, onStdout: (text) => (heard += text) });
  assert.deepEqual((await commands.list()).map((it) => it.pid), [cat.pid]);
  await commands.sendStdin(cat.pid, "before ");
  await until(() => heard === "before ");
  hatchway("sandbox", "move", sandboxId);
  const second = await commands.connect(cat.pid);
  await commands.sendStdin(cat.pid, "after");
  await commands.closeStdin(cat.pid);
  assert.deepEqual([(await cat.wait()).stdout, (await second.wait()).stdout], ["before after", "after"]);

  const sleeper = await commands.run("sleep 98765", { background: true });
  await sleeper.disconnect();
  assert.equal(await commands.kill(sleeper.pid), true);
  await until(async () => !(await commands.kill(sleeper.pid)));
  await assert.rejects(commands.connect(sleeper.pid), e2b.NotFoundError);
}

async function pty({ pty }) {
  let screen = "";
  const onData = (bytes) => (screen += Buffer.from(bytes));
  const type = (keys) => pty.sendInput(shell.pid, Buffer.from(keys));
  const shell = await pty.create({ cols: 80, rows: 24, onData });
  await pty.resize(shell.pid, { cols: 101, rows: 31 });
  await type("stty size\n");
  await until(() => screen.includes("31 101"));
  await shell.disconnect();
  const again = await pty.connect(shell.pid, { onData });
  await type("exit 7\n");
  await assert.rejects(again.wait(), (error) => error.exitCode === 7);
  assert.equal(await pty.kill((await pty.create({ cols: 80, rows: 24, onData })).pid), true);
}

async function files(sandbox) {
  const { files } = sandbox;
  const [name, bytes] = ["d/-a \"b\" é🙂+%20.bin", Uint8Array.from({ length: 300_000 }, (_, at) => at % 251)];
  assert.deepEqual([await files.makeDir("d"), await files.makeDir("d")], [true, false]);
  const events = [];
  const watch = await files.watchDir("d", (event) => events.push(`${event.type} ${event.name}`), { recursive: true });
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    assert((await files.write(name, bytes.buffer, options)).path.endsWith(name));
    assert.deepEqual(await files.read(name, { format: "bytes" }), bytes);
  }
  await files.write([{ path: "d/e/one", data: "1" }, { path: "d/empty", data: "" }]);
  await files.writeFiles([{ path: "d/two \"2\"", data: new Blob(["2"]) }, { path: "d/three", data: "3" }]);
  assert.deepEqual([await files.read("d/e/one"), await files.read("d/empty"), await files.read('d/two "2"')], ["1", "", "2"]);
  assert.equal((await files.read(name, { format: "blob" })).size, bytes.length);
  assert.equal(await new Response(await files.read("d/three", { format: "stream" })).text(), "3");
  await until(() => events.includes("write three") && events.includes("create e/one"));
  await watch.stop();

  assert.equal((await files.list("d", { depth: 2 })).length, 6);
  const info = await files.getInfo(name);
  assert.deepEqual([info.size, info.type, info.permissions], [bytes.length, "file", "-rw-r--r--"]);
  assert.equal((await files.rename("d/three", "d/f/four")).name, "four");
  await files.remove("d/f");
  assert.deepEqual([await files.exists("d/f/four"), await files.exists("d/e")], [false, true]);
  for (const call of ["read", "getInfo", "list"]) await assert.rejects(files[call]("absent"), e2b.FileNotFoundError);

  const form = new FormData();
  form.append("file", new Blob(["by URL"]), "other-name");
  assert.equal((await fetch(await sandbox.uploadUrl("signed é"), { method: "POST", body: form })).status, 200);
  const url = await sandbox.downloadUrl("signed é", { useSignatureExpiration: 60 });
  assert.equal(await (await fetch(url)).text(), "by URL");
  assert.equal((await fetch(url.replace("signed", "d%2Fempty"))).status, 401);
}

const sandbox = await Sandbox.create({ envs: { GIVEN: "given" }, metadata: { by: "java script" } });
const { sandboxId } = sandbox;
await commands(sandbox);
await pty(sandbox);
await files(sandbox);
assert.equal(sandbox.getHost(3000), `3000-${sandboxId}.${process.env.E2B_DOMAIN}`);
const listed = await Sandbox.list({ query: { metadata: { by: "java script" } } }).nextItems();
assert.deepEqual(listed.map((it) => it.sandboxId), [sandboxId]);
await sandbox.setTimeout(1_000_000);
assert(Math.abs((await sandbox.getInfo()).endAt - Date.now() - 1_000_000) < 60_000);
assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
assert.equal(await (await Sandbox.connect(sandboxId)).files.read("d/e/one"), "1");
await assert.rejects(Sandbox.create({ allowInternetAccess: false }), /allow_internet_access/);
await assert.rejects(Sandbox.create({ apiKey: `hwk_${"0".repeat(43)}` }), e2b.AuthenticationError);
await sandbox.kill();
assert.deepEqual([await sandbox.isRunning(), await Sandbox.kill(sandboxId)], [false, false]);
await assert.rejects(Sandbox.connect(sandboxId), e2b.SandboxNotFoundError);
console.log("passed");
