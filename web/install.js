import { storedKeys } from "./keys.js";

/** Safari gives an installed page empty storage, but without a manifest it starts it at the present address. */
const INSTALLS_ADDRESS = "standalone" in navigator;

export function offerInstalling() {
  if (INSTALLS_ADDRESS) return;
  document.head.append(
    Object.assign(document.createElement("link"), { rel: "manifest", href: "manifest.json" }),
  );
}

/** Whether an installed page would lack the key, unless that is put into the address first. */
export function installingLosesKey() {
  return "standalone" in navigator && !navigator.standalone && storedKeys().length > 0;
}

/** @returns {() => void} takes it out again */
export function putKeyInAddress() {
  const bare = location.pathname + location.search;
  history.replaceState(null, "", `${bare}#key=${encodeURIComponent(storedKeys()[0])}`);
  return () => history.replaceState(null, "", bare);
}
