// A tour with the TypeScript SDK. test_sdks.py runs it beside its node_modules.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { CommandExitError, Sandbox, Template, Volume, waitForPort } from "e2b";

const output = async (sandbox, command) => (await sandbox.commands.run(command)).stdout.trim();

writeFileSync("f", "copied");
const template = Template({ fileContextPath: process.cwd() })
  .fromBaseImage()
  .copy("f", "f")
  .setStartCmd("python3 -m http.server 8000", waitForPort(8000));
await Template.build(template, "typescript");

const volume = await Volume.create("typescript");
await volume.writeFile("/v", "volume");
const sandbox = await Sandbox.create("typescript", {
  timeoutMs: 600_000,
  envs: { A: "€" },
  metadata: { run: "a&b" },
  volumeMounts: { "/data": volume },
  network: { denyOut: ["0.0.0.0/0"] },
});
assert.equal(await output(sandbox, "echo $A $(curl -s localhost:8000/f; cat /data/v)"), "€ copiedvolume");
await assert.rejects(sandbox.commands.run("exit 3"), (e) => e instanceof CommandExitError && e.exitCode === 3);

const cat = await sandbox.commands.run("head -1", { background: true, stdin: true });
await sandbox.commands.sendStdin(cat.pid, "line\n");
assert.equal((await cat.wait()).stdout, "line\n");

let onEvent, screen = "";
const event = new Promise((resolve) => (onEvent = resolve));
const watcher = await sandbox.files.watchDir("/home/user", onEvent);
await sandbox.files.write([{ path: "a", data: "1" }, { path: "d/b", data: new Blob(["2"]) }]);
assert.equal((await event).name, "a");
await watcher.stop();
assert.deepEqual((await sandbox.files.list("d")).map((each) => each.name), ["b"]);
assert.equal(await (await fetch(await sandbox.downloadUrl("d/b"))).text(), "2");

const onData = (data) => void (screen += Buffer.from(data));
const terminal = await sandbox.pty.create({ cols: 90, rows: 30, onData });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /30 90/);

const [child] = await sandbox.fork({ timeoutMs: 600_000 });
const snapshot = await sandbox.createSnapshot();
await sandbox.pause();
for (const each of [child, await Sandbox.create(snapshot.snapshotId), await Sandbox.connect(sandbox.sandboxId)])
  assert.equal(await each.files.read("a"), "1");
assert.equal((await Sandbox.list({ query: { metadata: { run: "a&b" } } }).nextItems()).length, 2);
assert.equal((await sandbox.getMetrics())[0].cpuCount, 2);
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
console.log("passed");
