import { call, whenReady } from "./api.js";
import { lineChart, ticksTo } from "./chart.js";
import { badge, bar, byId, element, empty, fixed, show, table } from "./ui.js";

const TONES = ["accent", "warn", "good", "other"];
const withInterval = (estimate) =>
  estimate ? [fixed(estimate.value), element("span", { className: "hint" }, ` ${fixed(estimate.low, 3)} to ${fixed(estimate.high, 3)}`)] : "Too few to tell";

function showAccuracy({ versions, outcomes, logging, logging_problem: problem, logged_share: share, lacking_fields: lacking }) {
  const lines = versions.slice(-TONES.length).map((each, place) => ({ name: `${each.version} ${each.role}`, tone: TONES[place], points: each.reliability }));
  const ticks = ticksTo(Math.max(0, ...lines.flatMap(({ points }) => points.flat())));
  const ideal = { name: "ideal", tone: "dashed", points: [[0, 0], [ticks.at(-1), ticks.at(-1)]] };
  const waiting = logging ? "No attribution window has closed on a shown record yet." : "Start the service with --log-impressions and send /feedback to see this.";
  show(
    "calibration",
    problem && element("p", { className: "error" }, `Logging has stopped: ${problem}`),
    share !== null && share < 1 && element("p", { className: "hint" }, `Traffic outruns the log, so ${fixed(100 * share, 1)}% of requests are sampled.`),
    lacking > 0 && element("p", { className: "hint" }, `${lacking.toLocaleString()} impressions are left out: their feedback lacks a training-only field.`),
    lines.length ? lineChart("Observed against predicted click rate", [...lines, ideal], ticks, String, 230) : empty(waiting),
    lines.length > 0 && element("p", { className: "hint" }, "Observed click rate (up) against predicted (across)."),
  );
  byId("accuracy-card").hidden = !versions.length;
  byId("retrain-feedback").hidden = !logging;
  const further = Object.entries(outcomes).flatMap(([name, own]) => own.map((each) => ({ ...each, version: `${each.version}, ${name}` })));
  const rows = [...versions, ...further].map((each) => [each.version, each.role, each.impressions.toLocaleString(), ...[each.logloss, each.auc, each.predicted_over_observed].map(withInterval)]);
  show("accuracy", table(["Version", "Role", "Impressions", "Log loss", "AUC", "Predicted / observed"], rows));
}

function showDrift(drift) {
  const fields = drift?.fields.toSorted((a, b) => b.psi - a.psi) ?? [];
  const scale = Math.max(0.3, fields[0]?.psi ?? 0);
  const rows = fields.map(({ name, psi, state, reason }) => {
    if (state === "too_few") return [name, element("span", { className: "hint" }, "Too few to tell"), "", ""];
    const tone = { stable: "good", moving: "warn", drifted: "bad", building_up: "good" }[state];
    return [[name, reason && element("div", { className: "hint" }, reason)], bar(psi / scale, tone), fixed(psi, 3), badge(state.replace("_", " "), tone)];
  });
  show("drift", rows.length ? table(["Field", "Population stability index", "", ""], rows) : empty("Too little traffic to tell yet."));
}

export async function refreshQuality() {
  const [live, drift] = await Promise.all([call("GET", "admin/live"), whenReady("admin/drift")]);
  showAccuracy(live);
  showDrift(drift);
}
