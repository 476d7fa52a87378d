import { call, whenReady } from "./api.js";
import { lineChart, ticksTo } from "./chart.js";
import { badge, bar, byId, element, empty, fixed, show, table } from "./ui.js";

const TONES = ["accent", "warn", "good", "other"];
const withInterval = (estimate) =>
  estimate ? [fixed(estimate.value), element("span", { className: "hint" }, ` ${fixed(estimate.low, 3)} to ${fixed(estimate.high, 3)}`)] : "–";

function showAccuracy({ versions, logging, logging_problem: problem }) {
  const lines = versions.slice(-TONES.length).map((each, place) => ({ name: `${each.version} ${each.role}`, tone: TONES[place], points: each.reliability }));
  const ticks = ticksTo(Math.max(0, ...lines.flatMap(({ points }) => points.flat())));
  const ideal = { name: "ideal", tone: "dashed", points: [[0, 0], [ticks.at(-1), ticks.at(-1)]] };
  const waiting = logging ? "No attribution window has closed on a shown record yet." : "Start the service with --log-impressions and send /feedback to see this.";
  show(
    "calibration",
    problem && element("p", { className: "error" }, `Logging has stopped: ${problem}`),
    lines.length ? lineChart("Observed against predicted click rate", [...lines, ideal], ticks, String, 230) : empty(waiting),
    lines.length > 0 && element("p", { className: "hint" }, "Observed click rate (up) against predicted (across)."),
  );
  byId("accuracy-card").hidden = !versions.length;
  byId("retrain-feedback").hidden = !logging;
  const rows = versions.map((each) => [each.version, each.role, each.impressions.toLocaleString(), ...[each.logloss, each.auc, each.predicted_over_observed].map(withInterval)]);
  show("accuracy", table(["Version", "Role", "Impressions", "Log loss", "AUC", "Predicted / observed"], rows));
}

function showDrift(drift) {
  const fields = drift?.fields.toSorted((a, b) => b.psi - a.psi) ?? [];
  const scale = Math.max(0.3, fields[0]?.psi ?? 0);
  const rows = fields.map(({ name, psi }) => {
    const [word, tone] = psi < 0.1 ? ["stable", "good"] : psi < 0.25 ? ["moving", "warn"] : ["drifted", "bad"];
    return [name, bar(psi / scale, tone), fixed(psi, 3), badge(word, tone)];
  });
  show("drift", rows.length ? table(["Field", "Population stability index", "", ""], rows) : empty("Too little traffic to tell yet."));
}

export async function refreshQuality() {
  const [live, drift] = await Promise.all([call("GET", "admin/live"), whenReady("admin/drift")]);
  showAccuracy(live);
  showDrift(drift);
}
