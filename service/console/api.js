// Calls to the public API. Paths are relative, so the console works behind a proxy's prefix.

export class ApiError extends Error {
  constructor(status, text) {
    let message = `The service answered ${status}.`;
    try {
      message = JSON.parse(text).error ?? message;
    } catch {
      // A proxy's error page is not JSON.
    }
    super(message);
    this.status = status;
  }
}

const authorization = () => `Bearer ${sessionStorage.getItem("token")}`;

/** The chosen endpoint's name; null for the default one. */
export const endpoint = new URLSearchParams(location.search).get("endpoint");

function onEndpoint(path) {
  if (!endpoint || path === "admin/endpoints") return path;
  return path.replace(/^(admin\/)?/, (admin) => `${admin}endpoints/${encodeURIComponent(endpoint)}/`);
}

export async function call(method, path, body) {
  const headers = { authorization: authorization(), "content-type": "application/json" };
  const reply = await fetch(onEndpoint(path), { method, headers, body: body && JSON.stringify(body) });
  if (!reply.ok) throw new ApiError(reply.status, await reply.text());
  return reply.headers.get("content-type").includes("json") ? reply.json() : reply.text();
}

/** Null while the service has no model. */
export const whenReady = (path) =>
  call("GET", path).catch((error) => (error.status === 503 ? null : Promise.reject(error)));

/** fetch cannot report an upload's progress. */
export function upload(file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", "admin/datasets");
    request.setRequestHeader("authorization", authorization());
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error("The upload failed."));
    request.onload = () =>
      request.status < 300
        ? resolve(JSON.parse(request.responseText))
        : reject(new ApiError(request.status, request.responseText));
    request.send(file);
  });
}
