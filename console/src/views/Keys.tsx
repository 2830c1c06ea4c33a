/** The operator's view of API keys and their quotas. */

import { type Api, change, path, useApi } from "../api";
import { ask, Field, tell } from "../components/dialogs";
import { Badge, Empty, Heading, Loaded, Meter, Notice, Table, Time } from "../components/parts";

type Key = Api["KeyInfo"];

const QUOTAS: Record<Api["Quota"], string> = {
  runningSandboxes: "Running",
  sandboxes: "Sandboxes",
  vcpus: "vCPUs",
  memoryMB: "Memory, MiB",
  snapshots: "Snapshots",
  templates: "Templates",
  storageMB: "Storage, MiB",
};

function QuotaFields({ quotas = {} }: { quotas?: Key["quotas"] }) {
  return (
    <fieldset class="quotas">
      <legend>Quotas. An empty one is no limit.</legend>
      {Object.entries(QUOTAS).map(([name, label]) => (
        <Field
          label={label}
          name={name}
          type="number"
          min={0}
          defaultValue={`${quotas[name] ?? ""}`}
        />
      ))}
    </fieldset>
  );
}

function quotasOf(form: FormData) {
  const limitOf = (name: string) => (form.get(name) ? Number(form.get(name)) : null);
  return Object.fromEntries(Object.keys(QUOTAS).map((name) => [name, limitOf(name)]));
}

function showNewKey({ name, key }: Api["CreatedKey"]) {
  ask({
    title: `The key of ${name}`,
    body: (
      <>
        <Notice tone="warn">Copy it now. The server cannot show it again.</Notice>
        <Field label="API key" value={key} readOnly onFocus={(e) => e.currentTarget.select()} />
      </>
    ),
    confirm: "Done",
  });
}

function askToCreate() {
  ask({
    title: "Create a key",
    body: (
      <>
        <Field label="Name" name="name" required />
        <label class="check">
          <input type="checkbox" name="metrics" />
          It only reads /metrics, as Prometheus does
        </label>
        <QuotaFields />
      </>
    ),
    confirm: "Create",
    async run(form) {
      const scope = form.get("metrics") ? "metrics" : "sandboxes";
      const body = { name: String(form.get("name")).trim(), scope, quotas: quotasOf(form) };
      showNewKey(await change("POST", "/api-keys", body));
    },
  });
}

function askForQuotas({ name, quotas }: Key) {
  ask({
    title: `The quotas of ${name}`,
    body: <QuotaFields quotas={quotas} />,
    confirm: "Save",
    run: (form) => change("PUT", path`/api-keys/${name}/quotas`, quotasOf(form)),
  });
}

function askToRevoke({ name }: Key) {
  ask({
    title: `Revoke the key of ${name}?`,
    body: <p>It stops working at once. What it owns stays, for a later key of the same name.</p>,
    confirm: "Revoke",
    destroys: true,
    run: () => change("DELETE", path`/api-keys/${name}`).then(() => tell(`Revoked ${name}.`)),
  });
}

function Usage({ label, used, limit }: { label: string; used?: number; limit?: number | null }) {
  // A cluster counts storage on each node, and has no total.
  const shown = used?.toLocaleString() ?? "–";
  if (typeof limit !== "number") return <>{shown}</>;
  return (
    <Meter label={label} used={used ?? 0} limit={limit}>
      {shown} of {limit.toLocaleString()}
    </Meter>
  );
}

function KeyRow({ of: key }: { of: Key }) {
  return (
    <tr>
      <td>
        <strong>{key.name}</strong> {key.scope === "metrics" && <Badge tone="plain">metrics</Badge>}
        <div class="muted">
          <Time at={key.createdAt} />
        </div>
      </td>
      {Object.entries(QUOTAS).map(([name, label]) => (
        <td>
          <Usage label={label} used={key.usage[name]} limit={key.quotas[name]} />
        </td>
      ))}
      <td>
        <div class="controls">
          <button type="button" onClick={() => askForQuotas(key)}>
            Quotas
          </button>
          <button type="button" class="destructive" onClick={() => askToRevoke(key)}>
            Revoke
          </button>
        </div>
      </td>
    </tr>
  );
}

/** Every key, with its use of each quota. */
export function Keys() {
  return (
    <>
      <Heading title="Keys">
        <button type="button" class="primary" onClick={askToCreate}>
          Create a key
        </button>
      </Heading>
      <Loaded from={useApi<Key[]>("/api-keys", 10)}>
        {(keys) =>
          keys.length ? (
            <Table columns={["Key", ...Object.values(QUOTAS), "Actions"]}>
              {keys.map((key) => (
                <KeyRow key={key.id} of={key} />
              ))}
            </Table>
          ) : (
            <Empty title="There is only the operator's key">
              Create one for each person or run. Each sees only what it has made.
            </Empty>
          )
        }
      </Loaded>
    </>
  );
}
