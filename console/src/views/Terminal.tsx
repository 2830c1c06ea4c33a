/** A shell in a sandbox. */

import { FitAddon } from "@xterm/addon-fit";
import { Terminal as Xterm } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import { useEffect, useRef, useState } from "preact/hooks";
import { type Api, change, path } from "../api";
import { Empty, Notice } from "../components/parts";
import { visible } from "../format";
import { call, processEvents } from "../guest";

type Sandbox = Api["SandboxInfo"];

const SHELL = {
  cmd: "/bin/sh",
  args: ["-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"],
  envs: { TERM: "xterm-256color", LANG: "C.UTF-8" },
};
const SIGHUP = 1;
const KEEP_ALIVE_SECONDS = 120;

// xterm.js makes style sheets and style attributes, and knows nothing of the page's policy. So the
// sheets get the page's nonce, and the attributes go through the CSSOM, which the policy allows.
const nonce = document.querySelector("script")?.nonce;
document.createElement = (tag: string, options?: ElementCreationOptions) => {
  const element = Document.prototype.createElement.call(document, tag, options);
  if (tag === "style") element.nonce = nonce;
  return element;
};
HTMLSpanElement.prototype.setAttribute = function (name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
};

/** A shell's process in the guest, and the screen that shows it. */
class Shell {
  private readonly screen = new Xterm({
    fontFamily: getComputedStyle(document.body).getPropertyValue("--mono"),
    fontSize: 13,
    theme: { background: "#0d1017", foreground: "#dfe3ea" },
    // A guest can print links. None is ever opened.
    linkHandler: { activate: () => {} },
  });
  private readonly closing = new AbortController();
  private readonly observer: ResizeObserver;
  private pid: number | undefined;
  private unsent = "";
  private isSending = false;

  constructor(
    private readonly sandbox: Sandbox,
    element: HTMLElement,
    private readonly report: (error: Error) => void,
  ) {
    const fit = new FitAddon();
    this.screen.loadAddon(fit);
    this.screen.open(element);
    fit.fit();
    this.observer = new ResizeObserver(() => fit.fit());
    this.observer.observe(element);
    this.screen.onData((typed) => this.type(typed));
    this.screen.onResize((size) => this.pid && this.tell("Update", { pty: { size } }));
    // The terminal takes Tab, so the keyboard needs another way out of it.
    this.screen.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  }

  /** Start the shell, or go back to it, and show its output. Return how it ended. */
  async run(): Promise<string> {
    const { sandbox, pid, screen } = this;
    const request = pid
      ? { process: { pid } }
      : { process: SHELL, pty: { size: { cols: screen.cols, rows: screen.rows } } };
    const method = pid ? "Connect" : "Start";
    screen.focus();
    for await (const event of processEvents(sandbox, method, request, this.closing.signal)) {
      if (event.start) {
        this.pid = event.start.pid;
        this.type("");
      }
      const data = Uint8Array.from(atob(event.data?.pty ?? ""), (char) => char.charCodeAt(0));
      // Waiting for the screen slows down a guest that floods it.
      await new Promise<void>((resolve) => screen.write(data, resolve));
      if (event.end) {
        this.pid = undefined;
        return event.end.status;
      }
    }
    return "";
  }

  /** Hang up on the shell, and remove the screen. */
  close(): void {
    if (this.pid) this.tell("SendSignal", { signal: SIGHUP });
    this.closing.abort();
    this.observer.disconnect();
    this.screen.dispose();
  }

  private tell(method: string, message: object): Promise<unknown> {
    const whole = { process: { pid: this.pid }, ...message };
    return call(this.sandbox, `process.Process/${method}`, whole).catch(this.report);
  }

  /** Send keys one request at a time, so that they arrive in order. */
  private async type(typed: string): Promise<void> {
    this.unsent += typed;
    if (this.isSending) return;
    this.isSending = true;
    while (this.unsent && this.pid) {
      const encoded = new TextEncoder().encode(this.unsent);
      this.unsent = "";
      const pty = btoa(Array.from(encoded, (byte) => String.fromCharCode(byte)).join(""));
      await this.tell("SendInput", { input: { pty } });
    }
    this.isSending = false;
  }
}

function Session({ sandbox }: { sandbox: Sandbox }) {
  const element = useRef<HTMLDivElement>(null);
  const shell = useRef<Shell>();
  const first = useRef(sandbox);
  const [stop, setStop] = useState<{ text: string; isError: boolean }>();
  const actions = useRef({
    fail: (error: Error) => setStop({ text: error.message, isError: true }),
    run() {
      setStop(undefined);
      const ended = (how: string) => setStop({ text: `The shell ended: ${how}.`, isError: false });
      shell.current?.run().then(ended, actions.current.fail);
    },
  });
  useEffect(() => {
    const { fail, run } = actions.current;
    const opened = new Shell(first.current, element.current as HTMLElement, fail);
    shell.current = opened;
    run();
    const url = path`/sandboxes/${first.current.sandboxID}/refreshes`;
    const keepAlive = () => change("POST", url, { duration: KEEP_ALIVE_SECONDS }).catch(fail);
    keepAlive();
    const timer = setInterval(keepAlive, (KEEP_ALIVE_SECONDS * 1000) / 4);
    return () => {
      clearInterval(timer);
      opened.close();
    };
  }, []);
  return (
    <>
      {stop && (
        <Notice tone={stop.isError ? "bad" : "plain"}>
          <span>{visible(stop.text)}</span>
          <button type="button" onClick={actions.current.run}>
            {stop.isError ? "Reconnect" : "Open another"}
          </button>
        </Notice>
      )}
      <div class="terminal-frame">
        <div ref={element} />
      </div>
      <p class="muted">
        Shift+Tab leaves the terminal. The sandbox does not time out while this tab is open, and
        leaving the tab ends the shell.
      </p>
    </>
  );
}

/** The terminal's tab. It starts no shell until it is asked to, since that changes a rollout. */
export function Terminal({ sandbox }: { sandbox: Sandbox }) {
  const [isOpen, setOpen] = useState(false);
  if (isOpen) return <Session sandbox={sandbox} />;
  return (
    <Empty title="Step into this sandbox">
      What you do in the shell changes the sandbox. To leave a rollout as it is, fork it first.
      <button type="button" class="primary" onClick={() => setOpen(true)}>
        Open a shell
      </button>
    </Empty>
  );
}
