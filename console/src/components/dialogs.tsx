/** The dialog that asks before an action, and the message that reports one. */

import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { visible } from "../format";
import { Store, useStore } from "../session";
import { Notice } from "./parts";

/** What to ask, and what to do with the answer. If `run` throws, the dialog stays and says why. */
export interface Question {
  title: string;
  body: ComponentChildren;
  confirm: string;
  destroys?: boolean;
  run?: (form: FormData) => Promise<unknown>;
}

const REPORT_MS = 6000;

const question = new Store<Question | null>(null);
const report = new Store<{ text: string; isError: boolean } | null>(null);

/** Open the dialog. */
export function ask(asked: Question): void {
  question.set(asked);
}

/** Show for a moment that something is done. */
export function tell(text: string): void {
  const told = { text, isError: false };
  report.set(told);
  setTimeout(() => report.get() === told && report.set(null), REPORT_MS);
}

/** Show why an action failed, until the user dismisses it. */
export function tellError(error: Error): void {
  report.set({ text: error.message, isError: true });
}

/** Close the dialog and the message, as when their key signs out. */
export function dismissAll(): void {
  question.set(null);
  report.set(null);
}

/** An input of a dialog, with its label. */
export function Field({ label, ...input }: { label: string } & JSX.InputHTMLAttributes) {
  return (
    <label class="field">
      {label}
      <input autocomplete="off" {...input} />
    </label>
  );
}

function Dialog({ asked }: { asked: Question }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const [isBusy, setBusy] = useState(false);
  const [problem, setProblem] = useState("");
  useLayoutEffect(() => {
    setProblem("");
    if (asked && !dialog.current?.open) dialog.current?.showModal();
  }, [asked]);

  async function submit(event: SubmitEvent) {
    event.preventDefault();
    setBusy(true);
    try {
      await asked.run?.(new FormData(event.currentTarget as HTMLFormElement));
      // The action may have asked the next question.
      if (question.get() === asked) dialog.current?.close();
    } catch (error) {
      if (question.get() === asked) setProblem((error as Error).message);
      else tellError(error as Error);
    } finally {
      setBusy(false);
    }
  }

  return (
    <dialog ref={dialog} aria-labelledby="dialog-title" onClose={() => question.set(null)}>
      <form key={asked.title} onSubmit={submit}>
        <h2 id="dialog-title">{visible(asked.title)}</h2>
        {asked.body}
        {problem && <Notice tone="bad">{visible(problem)}</Notice>}
        <div class="controls">
          {asked.run && (
            <button type="button" onClick={() => dialog.current?.close()}>
              {isBusy ? "Hide" : "Cancel"}
            </button>
          )}
          <button type="submit" class={asked.destroys ? "danger" : "primary"} disabled={isBusy}>
            {isBusy ? "Working…" : asked.confirm}
          </button>
        </div>
      </form>
    </dialog>
  );
}

/** The place in the page where the dialog and the message appear. */
export function Dialogs() {
  const asked = useStore(question);
  const told = useStore(report);
  return (
    <>
      {asked && <Dialog asked={asked} />}
      {told && (
        <div class="toast">
          <Notice tone={told.isError ? "bad" : "good"}>
            <span>{visible(told.text)}</span>
            <button type="button" onClick={() => report.set(null)}>
              Dismiss
            </button>
          </Notice>
        </div>
      )}
    </>
  );
}
