// Calls the API. The page shares the server's upload with the games, so polling is paced by the bytes received.
const BYTES_PER_S = 700;
const OVERHEAD_BYTES = 400; // The HTTP, TLS and TCP/IP headers of one response.
const MIN_INTERVAL_S = 2;
let spentBytes = 0;

export async function callApi(path, method = "GET", body = undefined) {
  const headers = { "Content-Type": "application/json", "X-Dashboard": "1" };
  const signal = AbortSignal.timeout(120_000);
  const response = await fetch(`api/${path}`, { method, headers, signal, body: JSON.stringify(body) });
  if (response.status === 401) location.reload();
  const text = await response.text();
  spentBytes += OVERHEAD_BYTES + Number(response.headers.get("Content-Length") ?? text.length);
  const answer = JSON.parse(text);
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

// Called after the first load, whose bytes should not delay the next poll.
export function resetSpentBytes() {
  spentBytes = 0;
}

export async function waitForNextPoll() {
  const seconds = Math.max(MIN_INTERVAL_S, spentBytes / BYTES_PER_S);
  spentBytes = 0;
  await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  if (document.hidden) await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
}
