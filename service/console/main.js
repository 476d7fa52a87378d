import { call, endpoint } from "./api.js";
import { refreshQuality } from "./quality.js";
import { refreshJobs } from "./retrain.js";
import { refreshForm } from "./score.js";
import { refreshTraffic } from "./traffic.js";
import { byId } from "./ui.js";
import { showVersions } from "./versions.js";

const REFRESH_MS = 1500;
let timer;

function showSignIn(problem = "") {
  sessionStorage.removeItem("token");
  byId("app").hidden = true;
  byId("sign-in").hidden = false;
  byId("sign-in-error").textContent = problem;
  byId("token").focus();
}

function showEndpoints({ endpoints }) {
  const picker = byId("endpoint");
  const options = endpoints.map((each) => new Option(each.name, each.default ? "" : each.name));
  if (String(options.map((each) => each.value)) !== String([...picker.options].map((each) => each.value))) {
    picker.replaceChildren(...options);
    picker.value = endpoint ?? "";
  }
  picker.hidden = options.length < 2 && !endpoint;
}

async function refresh() {
  if (!sessionStorage.getItem("token")) return showSignIn();
  const status = byId("status");
  try {
    showEndpoints(await call("GET", "admin/endpoints"));
    const models = await call("GET", "admin/models");
    showVersions(models);
    await Promise.all([refreshTraffic(models), refreshQuality(), refreshJobs(), refreshForm(models.active)]);
    const ready = models.workers.some((worker) => worker.serving.active);
    Object.assign(status, { textContent: ready ? "Serving" : "Not ready", className: `badge ${ready ? "good" : "warn"}`, title: "" });
  } catch (error) {
    if (error.status === 401) return showSignIn("That token was refused.");
    Object.assign(status, { textContent: "Unreachable", className: "badge bad", title: error.message });
  }
  byId("sign-in").hidden = true;
  byId("app").hidden = false;
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
  refresh();
};
byId("sign-out").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};
byId("endpoint").onchange = ({ target }) => {
  location.search = target.value && new URLSearchParams({ endpoint: target.value });
};
byId("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = dark ? "light" : "dark"));
};
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
document.addEventListener("changed", refresh);
refresh();
