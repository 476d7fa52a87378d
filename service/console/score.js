import { call, whenReady } from "./api.js";
import { badge, bar, byId, element, empty, fixed, handler, show, table } from "./ui.js";

const TONES = { known: "good", unseen: "warn" };
let inputs = new Map();
let shownVersion;

/** Rebuilds the form when the active version changes, and keeps what was typed. */
export async function refreshForm(active) {
  if (active === shownVersion) return;
  const schema = await whenReady("schema");
  shownVersion = schema?.version;
  const typed = inputs;
  inputs = new Map();
  const labels = (schema?.fields ?? []).filter(({ source }) => !source).map(({ name }) => {
    const example = schema.example.records[0][name];
    const value = typed.get(name)?.value ?? (Array.isArray(example) ? JSON.stringify(example) : example);
    inputs.set(name, element("input", { value }));
    return element("label", {}, name, inputs.get(name));
  });
  byId("score-fields").replaceChildren(...(schema ? labels : [empty("No model is being served yet.")]));
}

function detail({ bin, hour, weekday, items, unseen_items: unseen, bucket }) {
  const edge = (value, open) => (value === null ? open : +value.toPrecision(4));
  if (bin) return `between ${edge(bin[0], "−∞")} and ${edge(bin[1], "∞")}`;
  if (weekday) return `${weekday}, hour ${hour} UTC`;
  if (items) return `${items} items, ${unseen} unseen`;
  return bucket === undefined ? "" : `bucket ${bucket}`;
}

byId("score-form").onsubmit = handler(async () => {
  // Sent as text, which the service reads by each field's type and which keeps long ids exact.
  const record = Object.fromEntries([...inputs].map(([name, input]) => [name, input.value || null]));
  const { version, records: [{ probability, fields }] } = await call("POST", "explain", { records: [record] });
  fields.sort((a, b) => Math.abs(b.logit_effect) - Math.abs(a.logit_effect));
  const rows = fields.map((field) => {
    const share = Math.abs(field.logit_effect) / (2 * Math.abs(fields[0].logit_effect) || 1);
    const effect = field.logit_effect > 0 ? bar(share, "good", 0.5) : bar(share, "bad", 0.5 - share);
    return [field.name, field.value, [badge(field.read_as, TONES[field.read_as]), ` ${detail(field)}`], effect, fixed(field.logit_effect, 3), fixed(field.probability_if_unknown)];
  });
  show(
    "explanation",
    element("strong", { className: "probability" }, `${fixed(100 * probability, 2)}%`),
    element("span", { className: "hint" }, `click probability from ${version}`),
    table(["Field", "Value", "Read as", "Effect against unknown", "Logits", "Score if unknown"], rows),
  );
});
