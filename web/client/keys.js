// A browser can show a WebSocket its key only in a subprotocol, which has no room for most signs. A token fits.

const TIMEOUT_MS = 10_000;
const REFUSALS = new Map([
  [401, "unauthorized"],
  [403, "forbidden"],
  [429, "too_many_wrong_keys"],
]);

/**
 * @param {unknown} text
 * @returns {text is string} also for a token
 */
export function isKey(text) {
  return typeof text === "string" && /^([!-~]{1,200}|ek_[\w-]{1,24000})$/.test(text);
}

/** @param {string} key */
export function fitsSubprotocol(key) {
  return /^[\w-]+$/.test(key);
}

/** @param {string} key */
export function isToken(key) {
  return key.startsWith("ek_") && fitsSubprotocol(key);
}

/**
 * @param {string | URL} address of the server's page
 * @param {string} key
 * @returns {Promise<{token: string} | {code: string, message: string}>}
 */
export async function requestToken(address, key) {
  const response = await fetch(new URL("v1/realtime/client_secrets", address), {
    method: "POST",
    headers: { Authorization: `Bearer ${key}` },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => null);
  const body = await response?.json().catch(() => null);
  if (response?.ok && typeof body?.value === "string") return { token: body.value };
  return { code: REFUSALS.get(response?.status ?? 0) ?? "unreachable", message: body?.error?.message ?? "" };
}
