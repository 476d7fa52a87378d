import { call } from "./api.js";
import { action, actions, ask, badge, byId, element, empty, fixed, handler, moment, show, table } from "./ui.js";

const paragraph = (text) => element("p", {}, text);

/** Offers to force a change that the service refuses because it would break requests. */
async function change(method, path, body) {
  try {
    return await call(method, path, body);
  } catch (error) {
    const forcible = error.status === 409 && error.message.includes("force");
    if (!forcible || !(await ask("Force this change?", [paragraph(error.message)], "Force"))) throw error;
    return call(method, path, { ...body, force: true });
  }
}

async function activate(version, models) {
  const effect = models.canary ? `It will score all traffic, and the canary ${models.canary.version} ends.` : "It will score all traffic.";
  if (!(await ask(`Activate ${version}?`, [paragraph(effect)], "Activate"))) return null;
  await change("POST", `admin/models/${version}/activate`, { expect_active: models.active });
  return `${version} is active.`;
}

async function startCanary(version) {
  const share = element("input", { type: "number", min: 0.01, max: 100, step: "any", value: 5, required: true });
  const field = element("input");
  const form = [element("label", {}, "Percent of traffic", share), element("label", {}, "Sticky field, such as the user (optional)", field)];
  if (!(await ask(`Canary ${version}`, form, "Start"))) return null;
  await change("PUT", "admin/canary", { version, share: share.value / 100, sticky_field: field.value || null });
  return `${version} takes ${share.value}% of traffic.`;
}

async function showReport(version) {
  const frame = element("iframe", { title: "Report", sandbox: "", srcdoc: await call("GET", `admin/models/${version}/report`) });
  await ask(`Report of ${version}`, [frame]);
}

const hint = (text) => element("span", { className: "hint" }, ` ${text}`);
const percent = (share) => `${share > 0 ? "+" : ""}${fixed(100 * share, 2)}%`;
const VERDICT_TONES = { better: "good", worse: "bad", undecided: "warn" };

function against(gate) {
  if (!gate?.verdict) return "";
  const { logloss_change: change, logloss_change_interval: interval } = gate.figures;
  const found = interval ? [` ${percent(change)}`, hint(`${interval.map(percent).join(" to ")},`)] : [];
  return [badge(gate.verdict, VERDICT_TONES[gate.verdict]), ...found, hint(`against ${gate.compared_with}`)];
}

function ownAuc({ auc, auc_interval: interval, clicks, too_few: tooFew, estimate }) {
  const counted = `${Math.round(clicks).toLocaleString()} clicks${estimate ? ", an estimate" : ""}`;
  if (tooFew ?? clicks < 50) return ["Too few to tell", hint(counted)];
  return [fixed(auc), hint(interval ? `${interval.map((bound) => fixed(bound, 3)).join(" to ")}, ${counted}` : counted)];
}

function row(models, { version, model, created, metrics, headline, gate, synthetic, damaged }) {
  const [active, canary, shadow] = [models.active, models.canary?.version, models.shadow].map((each) => each === version);
  const roles = [
    active && badge("active", "good"),
    canary && badge(`canary ${+(100 * models.canary.share).toFixed(2)}%`, "warn"),
    shadow && badge("shadow", "other"),
    synthetic && badge("synthetic"),
    damaged && badge("damaged", "bad"),
  ];
  const stop = (role) => action(`Stop ${role}`, version, () => call("DELETE", `admin/${role}`).then(() => `The ${role} has stopped.`));
  const startShadow = () => change("PUT", "admin/shadow", { version }).then(() => `${version} shadows the active version.`);
  const buttons = [
    !active && action("Activate", version, () => activate(version, models)),
    !active && (canary ? stop("canary") : action("Canary", version, () => startCanary(version))),
    !active && (shadow ? stop("shadow") : action("Shadow", version, startShadow)),
    action("Report", version, () => showReport(version)),
  ];
  const figures = [against(gate), damaged ? "" : ownAuc(metrics[headline])];
  return [element("strong", {}, version), roles, model ?? damaged, moment(created), ...figures, !damaged && actions(...buttons)];
}

export function showVersions(models) {
  const headings = ["Version", "Role", "Model", "Trained", "Gate: log loss on common rows", "AUC on its own held-out rows", ""];
  const rows = models.versions.toReversed().map((each) => row(models, each));
  show("version-table", rows.length ? table(headings, rows) : empty("No versions yet. Upload a click log below."));

  const current = models.comparisons.filter((c) => c.active === models.active && [models.shadow, models.canary?.version].includes(c.version));
  const sentence = (c) =>
    `On ${c.records.toLocaleString()} records, ${c.role} ${c.version} averages ${fixed(c.mean_score)} against ${c.active}'s ` +
    `${fixed(c.active_mean_score)}, with a mean difference of ${fixed(c.mean_absolute_difference)} and a correlation of ${fixed(c.correlation, 3)}.`;
  show("comparisons", current.map((c) => element("p", { className: "hint" }, sentence(c))));

  const target = models.rollback_target;
  Object.assign(byId("rollback"), {
    disabled: !target,
    textContent: target ? `Roll back to ${target}` : "Roll back",
    onclick: handler(async () => {
      if (!(await ask(`Roll back to ${target}?`, [paragraph("Any canary or shadow ends too.")], "Roll back"))) return null;
      return `${(await call("POST", "admin/rollback", { to: target, expect_active: models.active })).active} is active.`;
    }),
  });
}
