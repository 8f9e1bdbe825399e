// Calls in the browser's IndexedDB. Every method rejects if that is forbidden, full, or of a later format.

const NAME = "duplex-server.calls";
const FORMAT = 1;
const PATIENCE_MS = 5000; // a tab that is frozen can hold the database up for good

/**
 * @typedef {object} StoredCall
 * @property {string} id
 * @property {string} conversation the id of the first call of those that continue each other
 * @property {number} began in Unix milliseconds
 * @property {number} updated
 * @property {number} seconds without pauses
 * @property {number} audioSeconds of that, from its start
 * @property {boolean} transcribed whether the caller's speech was written down
 * @property {import("./transcript.js").Turn[]} turns
 */

/**
 * @typedef {object} AudioPiece
 * @property {string} call
 * @property {number} start in frames
 * @property {Blob} pcm16 at 16 kHz, with the caller on the left and the assistant on the right
 */

export class CallStore {
  /** @type {Promise<IDBDatabase> | undefined} */
  #database;

  /** @returns {Promise<StoredCall[]>} */
  async calls() {
    const calls = await this.#transact("readonly", (calls) => result(calls.getAll()));
    return calls.filter(isCall);
  }

  /**
   * @param {string} id
   * @returns {Promise<AudioPiece[]>}
   */
  audio(id) {
    return this.#transact("readonly", (_, audio) => result(audio.getAll(piecesOf(id))));
  }

  /**
   * @param {StoredCall} call
   * @param {AudioPiece[]} pieces
   * @param {boolean} known it has been written before
   * @returns {Promise<boolean>} false if it has been deleted since, and then it stays so
   */
  write(call, pieces, known) {
    return this.#transact("readwrite", async (calls, audio) => {
      if (known && !(await result(calls.count(call.id)))) return false;
      calls.put(call);
      for (const piece of pieces) audio.put(piece);
      return true;
    });
  }

  /** @param {string} id */
  removeAudio(id) {
    return this.#transact("readwrite", async (calls, audio) => {
      const call = await result(calls.get(id));
      if (call) calls.put({ ...call, audioSeconds: 0 });
      audio.delete(piecesOf(id));
    });
  }

  /** @param {string} conversation */
  remove(conversation) {
    return this.#transact("readwrite", async (calls, audio) => {
      for (const call of await result(calls.getAll())) {
        if (call.conversation !== conversation) continue;
        calls.delete(call.id);
        audio.delete(piecesOf(call.id));
      }
    });
  }

  /** Also takes what this version cannot read. */
  async removeAll() {
    await inTime(result(indexedDB.deleteDatabase(NAME)));
  }

  /**
   * @template T
   * @param {IDBTransactionMode} mode
   * @param {(calls: IDBObjectStore, audio: IDBObjectStore) => Promise<T>} work
   * @returns {Promise<T>} once it is committed, since a lack of room shows only then
   */
  async #transact(mode, work) {
    this.#database ??= this.#open();
    const database = await this.#database.catch((error) => {
      this.#database = undefined;
      throw error;
    });
    const transaction = database.transaction(["calls", "audio"], mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const working = work(transaction.objectStore("calls"), transaction.objectStore("audio"));
    return (await Promise.all([working, committed]))[0];
  }

  async #open() {
    const request = indexedDB.open(NAME, FORMAT);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("calls", { keyPath: "id" });
      request.result.createObjectStore("audio", { keyPath: ["call", "start"] });
    };
    const opening = result(request).then((database) => {
      database.onclose = database.onversionchange = () => {
        database.close();
        this.#database = undefined;
      };
      return database;
    });
    return inTime(opening);
  }
}

/** @param {any} call */
function isCall(call) {
  const numbers = [call.began, call.updated, call.seconds, call.audioSeconds];
  /** @param {any} turn */
  const isTurn = (turn) => typeof turn?.text === "string";
  return numbers.every(Number.isFinite) && Array.isArray(call.turns) && call.turns.every(isTurn);
}

/** @param {string} id */
function piecesOf(id) {
  return IDBKeyRange.bound([id, 0], [id, Infinity]);
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * @template T
 * @param {Promise<T>} promise
 * @returns {Promise<T>}
 */
function inTime(promise) {
  return new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    setTimeout(() => reject(new DOMException("The database did not answer.", "TimeoutError")), PATIENCE_MS);
  });
}
