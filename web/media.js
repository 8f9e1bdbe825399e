// The browser's microphones, loudspeakers and cameras.

/**
 * @param {"audio" | "video"} kind
 * @param {MediaTrackConstraints} wishes
 * @param {string} id if it is empty, or its device has gone, the browser picks one
 */
export async function openDevice(kind, wishes, id) {
  if (id) {
    try {
      return await navigator.mediaDevices.getUserMedia({ [kind]: { ...wishes, deviceId: { exact: id } } });
    } catch (error) {
      const { name } = /** @type {Error} */ (error);
      if (name !== "OverconstrainedError" && name !== "NotFoundError") throw error;
    }
  }
  return navigator.mediaDevices.getUserMedia({ [kind]: wishes });
}

/** @param {MediaDeviceKind} kind a browser lists none until the page has been allowed one */
export async function listDevices(kind) {
  const devices = (await navigator.mediaDevices?.enumerateDevices()) ?? [];
  return devices.filter((device) => device.kind === kind && !["", "default"].includes(device.deviceId));
}

/** @param {MediaStream} stream */
export function release(stream) {
  for (const track of stream.getTracks()) track.stop();
}
