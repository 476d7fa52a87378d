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

async function activate(version) {
  if (!(await ask(`Activate ${version}?`, [paragraph("It will score all traffic.")], "Activate"))) return null;
  await change("POST", `admin/models/${version}/activate`, {});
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

function row(models, { version, model, created, metrics, synthetic, damaged }) {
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
    !active && action("Activate", version, () => activate(version)),
    !active && (canary ? stop("canary") : action("Canary", version, () => startCanary(version))),
    !active && (shadow ? stop("shadow") : action("Shadow", version, startShadow)),
    action("Report", version, () => showReport(version)),
  ];
  const figures = ["auc", "logloss", "predicted_over_observed"].map((name) => fixed(metrics?.valid[name]));
  return [element("strong", {}, version), roles, model ?? damaged, moment(created), ...figures, !damaged && actions(...buttons)];
}

export function showVersions(models) {
  const headings = ["Version", "Role", "Model", "Trained", "Validation AUC", "Log loss", "Predicted / observed", ""];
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
      return `${(await call("POST", "admin/rollback")).active} is active.`;
    }),
  });
}
