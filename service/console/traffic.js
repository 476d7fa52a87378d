// Rates and percentiles, from the growth of each worker's counters since the last look.
import { call } from "./api.js";
import { lineChart } from "./chart.js";
import { element, fixed, show } from "./ui.js";

const SPAN_SECONDS = 120;
let previous = new Map();
let history = [];

function percentile(counts, bounds, share) {
  let rest = share * counts.reduce((a, b) => a + b, 0);
  for (const [place, count] of counts.entries()) {
    if (count && rest <= count) {
      const low = bounds[place - 1] ?? 0;
      return 1000 * (low + ((bounds[place] ?? low) - low) * (rest / count));
    }
    rest -= count;
  }
  return null;
}

function measure({ workers, latency_bounds: bounds }) {
  const point = { time: Date.now() / 1000, requests: 0, failures: 0, records: 0 };
  const counts = Array(bounds.length + 1).fill(0);
  const latest = new Map();
  for (const worker of workers) {
    // A worker reports once a second, so this look may have found nothing new.
    const known = previous.get(worker.worker) ?? {};
    const before = known.now?.time === worker.time ? known.before : known.now;
    latest.set(worker.worker, { before, now: worker });
    if (!before) continue;
    for (const name of ["requests", "failures", "records"]) {
      point[name] += (worker[name] - before[name]) / (worker.time - before.time);
    }
    worker.latency.forEach((count, place) => (counts[place] += count - before.latency[place]));
  }
  const measured = [...latest.values()].some(({ before }) => before);
  previous = latest;
  return measured && { ...point, p50: percentile(counts, bounds, 0.5), p99: percentile(counts, bounds, 0.99) };
}

export async function refreshTraffic(models) {
  const point = measure(await call("GET", "admin/traffic"));
  const now = Date.now() / 1000;
  history = [...history, point].filter((each) => each && each.time > now - SPAN_SECONDS);
  const whole = (value) => (point ? Math.round(value).toLocaleString() : "–");
  const figures = {
    "Active version": models.active ?? "none",
    "Requests a second": whole(point.requests),
    "Records a second": whole(point.records),
    "p99 latency": point.p99 ? `${fixed(point.p99, 1)} ms` : "–",
    "Failures a second": whole(point.failures),
    Workers: String(models.workers.length),
  };
  const card = ([name, value]) => element("div", { className: "card" }, element("span", {}, name), element("strong", {}, value));
  show("figures", Object.entries(figures).map(card));

  const line = (name, tone) => ({
    name,
    tone,
    points: history.filter((each) => each[name] !== null).map((each) => [each.time - now, each[name]]),
  });
  const shown = Math.min(20 * Math.ceil((now - (history[0]?.time ?? now) + 1) / 20), SPAN_SECONDS);
  const ticks = [4, 3, 2, 1, 0].map((quarters) => (-shown * quarters) / 4);
  const text = (seconds) => (seconds ? `${seconds} s` : "now");
  show("rate-chart", lineChart("Requests a second", [line("requests", "accent"), line("failures", "bad")], ticks, text));
  show("latency-chart", lineChart("Latency", [line("p50", "accent"), line("p99", "warn")], ticks, text));
}
