import { badge, element } from "./ui.js";

const [WIDTH, LEFT, RIGHT, TOP, BOTTOM] = [560, 44, 18, 8, 22];

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Round values from zero to at least `largest`. */
export function ticksTo(largest) {
  const magnitude = 10 ** Math.floor(Math.log10((largest || 1) / 4));
  const step = [1, 2, 5, 10].map((n) => n * magnitude).find((n) => (largest || 1) / n <= 4);
  const count = Math.ceil((largest || 1) / step) + 1;
  return Array.from({ length: count }, (_, n) => Number((n * step).toPrecision(3)));
}

/** `series` is a list of {name, tone, points}; `xTicks` runs from the left edge to the right. */
export function lineChart(label, series, xTicks, xText, height = 150) {
  const yTicks = ticksTo(Math.max(0, ...series.flatMap(({ points }) => points.map(([, y]) => y))));
  const x = (value) => LEFT + ((value - xTicks[0]) / (xTicks.at(-1) - xTicks[0])) * (WIDTH - LEFT - RIGHT);
  const y = (value) => height - BOTTOM - (value / yTicks.at(-1)) * (height - BOTTOM - TOP);
  const plot = shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": label },
    ...yTicks.flatMap((tick) => [
      shape("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(tick), y2: y(tick) }),
      shape("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" }, tick.toLocaleString()),
    ]),
    ...xTicks.map((tick) => shape("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, xText(tick))),
    ...series.map(({ tone, points }) =>
      shape("polyline", { class: tone, points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }),
    ),
  );
  return [plot, element("div", { className: "legend" }, series.map(({ name, tone }) => badge(name, tone)))];
}
