// The page shares the server's upload with the games, so it counts what it costs and waits to make up for it.
const BYTES_PER_S = 700;
const OVERHEAD_BYTES = 400; // Of one answer: HTTP, TLS and TCP/IP headers.
const SHORTEST_S = 2;
let spentBytes = 0;

export async function ask(path, method = "GET", body = undefined) {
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

// The first load has an allowance of its own.
export function forgive() {
  spentBytes = 0;
}

export async function rest() {
  const seconds = Math.max(SHORTEST_S, spentBytes / BYTES_PER_S);
  spentBytes = 0;
  await new Promise((wake) => setTimeout(wake, 1000 * seconds));
  if (document.hidden) await new Promise((wake) => addEventListener("visibilitychange", wake, { once: true }));
}
