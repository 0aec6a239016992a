// Talking to the server.

const TOKEN = new URLSearchParams(location.search).get("token");

export class Unreachable extends Error {}

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== null);
  return `${path}?${new URLSearchParams([...given, ["token", TOKEN]])}`;
}

async function call(url, options) {
  const response = await fetch(url, options).catch(() => null);
  const answer = response?.status === 403 ? null : await response?.json().catch(() => response.ok ? null : {});
  if (!answer) throw new Unreachable("the server did not answer.");
  if (!response.ok) throw new Error(answer.error ?? "the server failed. Its console says why.");
  return answer;
}

export const get = (path, query, milliseconds) => call(address(path, query), milliseconds && { signal: AbortSignal.timeout(milliseconds) });

export const post = (path, body = {}) => call(address(path), {
  method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body),
});
