// The server's JSON API.

const SERVER_GONE =
  "The server does not answer. Every decision so far is saved. " +
  "Run video-opd serve again, and this page will reconnect.";

const BAD_REQUEST = 400;

/** A request has failed. After a conflict, `item` is what another tab has made of the item. */
export class ApiError extends Error {
  constructor(message, status = null, item = null) {
    super(message);
    this.item = item;
    this.isServerGone = status === null;
    this.isMistake = status === BAD_REQUEST; // so asking again would not help
  }
}

/** Return the name by which the server knows this tab's decisions. It outlasts a reload. */
function tabName() {
  sessionStorage.tab ??= crypto.getRandomValues(new Uint32Array(2)).join("-");
  return sessionStorage.tab;
}

/** Return a successful response, or throw an `ApiError` that has the server's own words. */
async function request(path, options) {
  let response;
  try {
    response = await fetch(`/api/${path}`, options);
  } catch {
    throw new ApiError(SERVER_GONE);
  }
  if (response.ok) {
    return response;
  }

  const unexplained = { detail: "The server has failed. Its terminal says why." };
  const body = await response.json().catch(() => unexplained);
  throw new ApiError(body.detail, response.status, body.item);
}

/** Return what the server answers. The `signal` can withdraw the request. */
export async function get(path, parameters = {}, signal = undefined) {
  const response = await request(`${path}?${new URLSearchParams(parameters)}`, { signal });
  return response.json();
}

/** Send a decision, and return its outcome once it is saved. */
export async function decide(action, body = {}) {
  const response = await request(action, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, tab: tabName() }),
  });
  return response.json();
}

/** Return the bytes of one segment of a video. */
export async function segment(video, number, signal) {
  const response = await request(`videos/${video}/segments/${number}`, { signal });
  return response.arrayBuffer();
}

export function thumbnailUrl(video, time) {
  return `/api/videos/${video}/thumbnail?time=${time}`;
}
