/** Why a call could not start or go on. The code is the server's own, or one of those in ui/explain.js. */
export class CallError extends Error {
  /**
   * @param {string} code
   * @param {string} [detail] the server's or the browser's own words
   */
  constructor(code, detail = "") {
    super(detail);
    this.name = "CallError";
    this.code = code;
  }

  /** @param {unknown} error */
  static from(error) {
    return error instanceof CallError ? error : new CallError("start_failed", String(error));
  }
}
