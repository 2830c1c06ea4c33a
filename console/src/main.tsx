/** The console's frame: signing in, the navigation, and the state of the connection. */

import { QueryClientProvider } from "@tanstack/preact-query";
import { render } from "preact";
import { useEffect, useErrorBoundary, useState } from "preact/hooks";
import { Link, Route, Router, Switch, useLocation } from "wouter-preact";
import { type Api, queries, refreshSoon, send, useApi } from "./api";
import { Dialogs, dismissAll } from "./components/dialogs";
import { Empty, Notice } from "./components/parts";
import { apiKey, isReachable, signOut, useStore } from "./session";
import { Compare } from "./views/Compare";
import { Keys } from "./views/Keys";
import { Overview } from "./views/Overview";
import { Sandbox } from "./views/Sandbox";
import { Sandboxes } from "./views/Sandboxes";
import { IDENTITY, SignIn } from "./views/SignIn";
import { Build, Templates } from "./views/Templates";
import { Tree } from "./views/Tree";
import "./base.css";
import "./frame.css";
import "./views.css";

const RECONNECT_MS = 2000;
const STORED_THEME = "aenv-theme";

function ConnectionBanner() {
  const isUp = useStore(isReachable);
  useEffect(() => {
    if (isUp) return;
    const timer = setInterval(async () => {
      const init = { signal: AbortSignal.timeout(RECONNECT_MS) };
      const hasAnswered = await send("/health", init).then(Boolean, (error) => "status" in error);
      if (hasAnswered) {
        isReachable.set(true);
        refreshSoon();
      }
    }, RECONNECT_MS);
    return () => clearInterval(timer);
  }, [isUp]);
  if (isUp) return null;
  return (
    <div class="banner" role="alert">
      The connection to the server is lost, so what you see may be out of date. Trying again…
    </div>
  );
}

function ThemeChoice() {
  const [theme, setTheme] = useState(localStorage.getItem(STORED_THEME) ?? "system");
  useEffect(() => {
    document.documentElement.dataset.theme = theme;
    localStorage.setItem(STORED_THEME, theme);
  }, [theme]);
  return (
    <select aria-label="Theme" value={theme} onChange={(e) => setTheme(e.currentTarget.value)}>
      <option value="system">System theme</option>
      <option value="light">Light</option>
      <option value="dark">Dark</option>
    </select>
  );
}

function Views({ isOperator }: { isOperator: boolean }) {
  const [error] = useErrorBoundary();
  if (error) return <Notice tone="bad">This view could not be drawn: {String(error)}</Notice>;
  return (
    <Switch>
      <Route path="/">{() => <Overview isOperator={isOperator} />}</Route>
      <Route path="/sandboxes" component={Sandboxes} />
      <Route path="/sandboxes/:id/:tab?">
        {({ id, tab }) => <Sandbox key={id} id={id} tab={tab ?? "transcript"} />}
      </Route>
      <Route path="/tree" component={Tree} />
      <Route path="/tree/compare" component={Compare} />
      <Route path="/templates/:tab?">{({ tab }) => <Templates tab={tab ?? ""} />}</Route>
      <Route path="/templates/:template/builds/:build">
        {({ template, build }) => <Build key={build} template={template} build={build} />}
      </Route>
      <Route path="/keys" component={Keys} />
      <Route>
        <Empty title="There is no such page">
          Go to <Link href="/">the overview</Link>.
        </Empty>
      </Route>
    </Switch>
  );
}

function Frame() {
  const [location] = useLocation();
  const holder = useApi<Api["RunSummary"]>(IDENTITY, 60).data?.key;
  const isOperator = holder === null;
  const section = location.split("/")[1] ?? "";
  const sections = ["Overview", "Sandboxes", "Tree", "Templates", ...(isOperator ? ["Keys"] : [])];
  return (
    <div class="frame">
      <header class="sidebar">
        <strong class="brand">AgentENV</strong>
        <nav aria-label="Views">
          {sections.map((name) => {
            const own = name === "Overview" ? "" : name.toLowerCase();
            return (
              <Link href={`/${own}`} aria-current={own === section ? "page" : undefined}>
                {name}
              </Link>
            );
          })}
        </nav>
        <div class="account">
          <span class="muted">{isOperator ? "Operator" : holder}</span>
          <ThemeChoice />
          <button type="button" onClick={() => signOut()}>
            Sign out
          </button>
        </div>
      </header>
      <main>
        <Views key={section} isOperator={isOperator} />
      </main>
      <Dialogs />
    </div>
  );
}

function App() {
  const key = useStore(apiKey);
  return (
    <QueryClientProvider client={queries}>
      <ConnectionBanner />
      <Router base="/console">{key ? <Frame /> : <SignIn />}</Router>
    </QueryClientProvider>
  );
}

// Nothing that one key has loaded may be shown to the next.
apiKey.subscribe(() => {
  queries.clear();
  dismissAll();
});
document.documentElement.dataset.theme = localStorage.getItem(STORED_THEME) ?? "system";
render(<App />, document.body);
