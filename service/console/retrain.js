import { call, upload } from "./api.js";
import { action, actions, ask, badge, bar, byId, element, handler, moment, show, table } from "./ui.js";

const TONES = { running: "accent", succeeded: "good", failed: "bad" };

function settings() {
  try {
    return { ...JSON.parse(byId("settings").value || "{}"), activate: byId("go-live").checked };
  } catch (error) {
    throw new Error(`The settings are not JSON: ${error.message}`);
  }
}

async function queue(request) {
  return (await call("POST", "admin/retrain", request)).reason ?? "The job is queued.";
}

byId("retrain-form").onsubmit = handler(async () => {
  const [request, progress] = [settings(), byId("upload-progress")];
  progress.hidden = false;
  try {
    const { dataset } = await upload(byId("log-file").files[0], (share) => (progress.value = share));
    return await queue({ ...request, dataset, log_name: byId("log-file").files[0].name });
  } finally {
    progress.hidden = true;
  }
});
byId("retrain-feedback").onclick = handler(() => queue({ ...settings(), feedback: true }));

function row({ job_id: id, state, created, progress, reason, activated, suspect }) {
  const held = state === "succeeded" && !activated;
  const running = [bar(progress.step / (progress.steps || 1), "accent"), `${progress.stage || "reading the log"} ${progress.status}`];
  const showLog = async () => {
    await ask("Job log", [element("pre", { tabIndex: 0 }, (await call("GET", `admin/jobs/${id}`)).log || "Nothing yet.")]);
  };
  const cancel = () => call("DELETE", `admin/jobs/${id}`).then(() => "The job is cancelled.");
  const accept = async () => {
    if (!(await ask("Accept this log?", [element("p", {}, reason)], "Accept"))) return null;
    return (await call("POST", `admin/jobs/${id}/accept`)).reason ?? "The job is queued.";
  };
  return [
    moment(created),
    held ? badge(suspect ? "suspect" : "held", "warn") : badge(state, TONES[state]),
    state === "running" ? running : reason,
    actions(["queued", "running"].includes(state) && action("Cancel", id, cancel), suspect && action("Accept", id, accept), action("Log", id, showLog)),
  ];
}

export async function refreshJobs() {
  const { jobs } = await call("GET", "admin/jobs");
  show("job-table", jobs.length > 0 && table(["Queued", "State", "Result", ""], jobs.slice(0, 20).map(row)));
}
