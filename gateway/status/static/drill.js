// One click of the crash button, from the click until the reply has got over the fault.
// The fault is armed for the reply's own request, so the server drops it when that request ends.

import {call} from "./api.js";

// The server blames a request that meets fault after fault with little progress between them.
const PIECES_BETWEEN_FAULTS = 32;

export class Drill {
  isSent = false;
  refusal = null;

  // The server knows the request only once the reply has begun, so `afterPieces` is at least 1.
  constructor(turn, kind, afterPieces) {
    Object.assign(this, {turn, kind, afterPieces});
  }

  // Arms the fault if it is due.
  async advance() {
    const {turn, kind} = this;
    if (this.isSent || turn.endedAt || turn.pieces.length < this.afterPieces) return;
    this.isSent = true;
    this.numEarlierFaults = turn.pauses.faults.size;
    await call("admin/faults", {body: {kind, request_id: turn.id}}).catch(error => this.refusal = error.message);
  }

  get fault() {
    return this.isSent && [...this.turn.pauses.faults.values()].slice(this.numEarlierFaults).at(-1);
  }

  get isOver() {
    if (this.refusal || this.turn.endedAt) return true;
    const recoveredAt = this.fault?.seenOverAt;
    return Boolean(recoveredAt) && this.turn.pieces.at(-PIECES_BETWEEN_FAULTS)?.time > recoveredAt;
  }

  describe({hang_timeout_s}) {
    if (this.fault) {
      if (this.isOver) return "The fault struck, as the mark in the reply shows.";
      return "The fault struck. You can crash the engine again once the reply has gone on for a while.";
    }
    if (this.turn.endedAt) return "The reply ended with no fault recorded, and none is left armed.";
    if (this.refusal) return `No fault was armed. ${this.refusal}`;
    if (!this.isSent) return "The fault will strike once the reply is under way.";
    if (this.kind !== "hang") return "The fault is armed for this reply.";
    return `The hang is armed for this reply. The server takes at least ${hang_timeout_s} s (--hang-timeout) to notice one.`;
  }
}
