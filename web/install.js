import { keysToTry, rememberKey } from "./keys.js";

/** Lets the page be installed in such a way that it keeps the key in its address. */
export function offerInstalling() {
  // The page may be installed before its first call. A second key has yet to prove itself against the first.
  const keys = keysToTry();
  if (keys.length === 1) rememberKey(keys[0]);
  // Safari gives an installed page empty storage, but without a manifest it starts it at the present address.
  if ("standalone" in navigator) return;
  document.head.append(
    Object.assign(document.createElement("link"), { rel: "manifest", href: "manifest.json" }),
  );
}
