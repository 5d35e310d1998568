// Calls the API. The page shares the server's upload with the games, so polling is paced by the bytes received.
const BYTES_PER_S = 700;
const OVERHEAD_BYTES = 400; // The HTTP, TLS and TCP/IP headers of one response.
const MIN_INTERVAL_MS = 2000;
const PING_EVERY_MS = 4000;
const STALE_AFTER_MS = 8000;
const GIVE_UP_AFTER_MS = 60_000;
let spentBytes = 0;
let heardAt = Date.now();

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// The time of the server's last byte, if that is too long ago. A slow answer counts while it keeps arriving.
export const silentSince = () => (Date.now() - heardAt > STALE_AFTER_MS ? heardAt : null);

async function fetchText(url, options) {
  const request = new AbortController();
  const giveUpLater = () => setTimeout(() => request.abort(new Error("the server does not answer")), GIVE_UP_AFTER_MS);
  let [text, timer] = ["", giveUpLater()];
  try {
    const response = await fetch(url, { ...options, signal: request.signal });
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk = { value: "" }; chunk && !chunk.done; chunk = await reader?.read()) {
      clearTimeout(timer);
      [text, timer, heardAt] = [text + chunk.value, giveUpLater(), Date.now()];
    }
    return [response, text];
  } catch (error) {
    throw error instanceof TypeError ? new Error("the server cannot be reached") : error;
  } finally {
    clearTimeout(timer);
  }
}

export async function callApi(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json", "X-Dashboard": "1" };
  const [response, text] = await fetchText(`api/${path}`, { method, headers, body: JSON.stringify(body) });
  if (response.status === 401) location.reload();
  // The server paces an episode's steps itself, so they need not delay the next poll.
  if (!path.startsWith("episode/")) spentBytes += OVERHEAD_BYTES + Number(response.headers.get("Content-Length") ?? text.length);
  // A reverse proxy that cannot reach the server answers with a page of its own.
  const answer = response.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : null;
  if (!response.ok) throw new Error(answer?.detail ?? `the answer was HTTP ${response.status}`);
  return answer;
}

export async function fetchPicture(path) {
  const response = await fetch(`api/${path}`).catch(() => Promise.reject(new Error("the server cannot be reached")));
  if (!response.ok) throw new Error((await response.json().catch(() => null))?.detail ?? `the answer was HTTP ${response.status}`);
  return createImageBitmap(await response.blob());
}

// Called after the first load, whose bytes should not delay the next poll.
export function resetSpentBytes() {
  spentBytes = 0;
}

// A large status makes the wait long. Pings then show that the server is still there, and one that fails ends it.
export async function waitForNextPoll() {
  const started = performance.now();
  const leftMs = () => started + Math.max(MIN_INTERVAL_MS, (1000 * spentBytes) / BYTES_PER_S) - performance.now();
  try {
    while (leftMs() > PING_EVERY_MS) {
      await sleep(PING_EVERY_MS);
      if (!document.hidden) await callApi("ping");
    }
    await sleep(leftMs());
  } catch {
    // The poll that follows reports the failure.
  }
  spentBytes = 0;
  if (document.hidden) await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
}
