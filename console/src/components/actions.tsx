/** The buttons that pause, resume, fork and kill sandboxes. */

import { type Api, change, path } from "../api";
import { counted } from "../format";
import { ask, Field, tell, tellError } from "./dialogs";

const MAX_NAMED_FAILURES = 5;

function some(ids: readonly string[]): string {
  return counted(ids.length, "sandbox", "sandboxes");
}

/** The input for how long a sandbox may run. `lifetimeOf` reads it. */
export function LifetimeField() {
  return (
    <Field label="Minutes to run" name="minutes" type="number" min={1} defaultValue="60" required />
  );
}

/** Return the seconds that a form's `LifetimeField` has. */
export function lifetimeOf(form: FormData): number {
  return 60 * Number(form.get("minutes"));
}

/** Do something to each sandbox, and report the outcome. One that fails does not stop the rest. */
async function forEach(ids: string[], done: string, act: (id: string) => Promise<unknown>) {
  const failures: string[] = [];
  const attempt = (id: string) =>
    act(id).catch((error) => failures.push(`${id}: ${error.message}`));
  await Promise.all(ids.map(attempt));
  if (!failures.length) return tell(`${done} ${some(ids)}.`);
  const lines = [`${failures.length} of ${some(ids)} failed.`, ...failures];
  tellError(new Error(lines.slice(0, 1 + MAX_NAMED_FAILURES).join("\n")));
}

function askToResume(ids: string[]) {
  ask({
    title: `Resume ${some(ids)}`,
    body: (
      <>
        <LifetimeField />
        <p>When that time is up, each is killed, unless it was created to pause at its timeout.</p>
      </>
    ),
    confirm: "Resume",
    run: (form) =>
      forEach(ids, "Resumed", (id) =>
        change("POST", path`/v2/sandboxes/${id}/connect`, { timeout: lifetimeOf(form) }),
      ),
  });
}

function askToFork(ids: string[]) {
  async function fork(id: string, form: FormData) {
    const body = { count: Number(form.get("count")), timeout: lifetimeOf(form) };
    const results = await change<Api["ForkResult"][]>("POST", path`/sandboxes/${id}/fork`, body);
    const errors = results.flatMap((result) => result.error?.message ?? []);
    if (errors.length) {
      throw new Error(
        `${errors.length} of its ${results.length} forks did not start: ${errors[0]}`,
      );
    }
  }
  ask({
    title: `Fork ${some(ids)}`,
    body: (
      <>
        <Field label="Forks of each" name="count" type="number" min={1} defaultValue="1" required />
        <LifetimeField />
      </>
    ),
    confirm: "Fork",
    run: (form) => forEach(ids, "Forked", (id) => fork(id, form)),
  });
}

function askToKill(ids: string[]) {
  ask({
    title: `Kill ${some(ids)}?`,
    body: <p>Their memory and files are lost for good. Their snapshots and transcripts stay.</p>,
    confirm: "Kill",
    destroys: true,
    run: () => forEach(ids, "Killed", (id) => change("DELETE", path`/sandboxes/${id}`)),
  });
}

/** The actions for some sandboxes. Pause and resume apply to those whose state allows it. */
export function SandboxActions({ sandboxes }: { sandboxes: Api["ListedSandbox"][] }) {
  const ids = (state?: Api["State"]) =>
    sandboxes.filter((each) => !state || each.state === state).map((each) => each.sandboxID);
  const pause = (running: string[]) =>
    forEach(running, "Paused", (id) => change("POST", path`/sandboxes/${id}/pause`));
  const button = (name: string, subjects: string[], act: (ids: string[]) => void, kind = "") => (
    <button type="button" class={kind} disabled={!subjects.length} onClick={() => act(subjects)}>
      {name}
    </button>
  );
  return (
    <>
      {button("Pause", ids("running"), pause)}
      {button("Resume", ids("paused"), askToResume)}
      {button("Fork", ids(), askToFork)}
      {button("Kill", ids(), askToKill, "destructive")}
    </>
  );
}
