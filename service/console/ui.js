// Building blocks. Text only ever enters the page as text nodes, so markup in it stays text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export const badge = (text, tone = "") => element("span", { className: `badge ${tone}` }, text);
export const empty = (text) => element("p", { className: "empty" }, text);
export const fixed = (value, digits = 4) => value?.toFixed(digits) ?? "–";
export const moment = (time) =>
  time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) : "–";

export function table(headings, rows) {
  const head = element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text)));
  const body = rows.map((cells) => element("tr", {}, cells.map((cell) => element("td", {}, cell))));
  const whole = element("table", {}, element("thead", {}, head), element("tbody", {}, body));
  return element("div", { className: "scroll" }, whole);
}

export function bar(share, tone, start = 0) {
  const fill = element("div", { className: `bar ${tone}` });
  Object.assign(fill.style, { width: `${100 * share}%`, marginLeft: `${100 * start}%` });
  return element("div", { className: "track" }, fill);
}

/** Replace a region's contents if they differ, and keep the keyboard's and the scroll's place. */
export function show(id, ...contents) {
  const region = byId(id);
  const next = element("div", {}, ...contents);
  if (next.innerHTML === region.innerHTML) return;
  const focused = region.contains(document.activeElement) && document.activeElement.ariaLabel;
  const scrolled = region.querySelector(".scroll")?.scrollTop;
  region.replaceChildren(...next.childNodes);
  if (scrolled) region.querySelector(".scroll")?.scrollTo(0, scrolled);
  if (focused) [...region.querySelectorAll("button")].find((b) => b.ariaLabel === focused)?.focus();
}

let toastTimer;
export function toast(message, tone = "good") {
  Object.assign(byId("toast"), { textContent: message, className: tone });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), tone === "bad" ? 15000 : 5000);
}

/** An event handler that shows the work's message or error, then has the page refreshed. */
export const handler = (work) => async (event) => {
  event.preventDefault();
  try {
    const message = await work();
    if (message) toast(message);
  } catch (error) {
    toast(error.message, "bad");
  }
  document.dispatchEvent(new Event("changed"));
};

export const action = (text, subject, work) =>
  element("button", { ariaLabel: `${text} ${subject}`, onclick: handler(work) }, text);
export const actions = (...buttons) => element("div", { className: "actions" }, buttons);

/** Resolves to whether the user confirmed. Without `confirmation` it only shows its contents. */
export function ask(title, contents, confirmation) {
  const dialog = byId("dialog");
  byId("dialog-title").textContent = title;
  byId("dialog-body").replaceChildren(...contents);
  Object.assign(byId("dialog-confirm"), { textContent: confirmation, hidden: !confirmation });
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
