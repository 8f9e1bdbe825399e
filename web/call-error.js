/** Why a call could not start or go on. The code is the server's own, or one of those in ui/explain.js. */
export class CallError extends Error {
  /**
   * @param {string} code
   * @param {string} [detail] the server's or the browser's own words
   * @param {number} [retryAfterS] when the server thinks it worth trying again
   */
  constructor(code, detail = "", retryAfterS) {
    super(detail);
    this.name = "CallError";
    this.code = code;
    this.retryAfterS = retryAfterS;
  }

  /** @param {unknown} error */
  static from(error) {
    return error instanceof CallError ? error : new CallError("start_failed", String(error));
  }
}
