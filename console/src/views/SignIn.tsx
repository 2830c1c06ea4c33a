/** The form that takes an API key. */

import { useRef, useState } from "preact/hooks";
import { ApiError, send } from "../api";
import { Notice } from "../components/parts";
import { signIn, signOutReason, useStore } from "../session";

/** The cheapest request that tells whose a key is. */
export const IDENTITY = "/summary?seconds=600";

const NOT_A_KEY = "The server does not know this key. Check that you copied all of it.";

/** Ask for a key, and keep it once the server has accepted it. */
export function SignIn() {
  const input = useRef<HTMLInputElement>(null);
  const [remember, setRemember] = useState(false);
  const [problem, setProblem] = useState("");
  const reason = useStore(signOutReason);

  async function submit(event: SubmitEvent) {
    event.preventDefault();
    // People paste the whole line that the server printed.
    const typed = input.current?.value.trim() ?? "";
    const key = typed.replace(/^(export\s+)?E2B_API_KEY=/, "").replace(/^(["'])(.*)\1$/, "$2");
    if (!/^[ -~]+$/.test(key)) return setProblem(NOT_A_KEY);
    try {
      await send(IDENTITY, { headers: { "X-API-Key": key } });
      signIn(key, remember);
    } catch (error) {
      const isUnknown = error instanceof ApiError && error.status === 401;
      setProblem(isUnknown ? NOT_A_KEY : (error as Error).message);
    }
  }

  return (
    <main class="sign-in">
      <form class="card" method="post" onSubmit={submit}>
        <h1 class="brand">AgentENV</h1>
        <p class="muted">
          Sign in with the <code>E2B_API_KEY</code> that the server printed as it started, or with a
          key that the server's operator gave you.
        </p>
        <label class="field">
          API key
          {/* It has no name, so that no form could ever put it in a URL. */}
          <input ref={input} type="password" autocomplete="current-password" required />
        </label>
        <label class="check">
          <input type="checkbox" onChange={(event) => setRemember(event.currentTarget.checked)} />
          Stay signed in on this browser
        </label>
        {(problem || reason) && <Notice tone="bad">{problem || reason}</Notice>}
        <button type="submit" class="primary">
          Sign in
        </button>
      </form>
    </main>
  );
}
