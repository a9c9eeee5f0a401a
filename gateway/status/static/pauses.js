// Marks where a reply paused for a fault. The stream itself says nothing of one, so a pause is the
// reply's longest silence during an incident that names its request. Times are on the page's clock.

import {duration, element} from "./dom.js";

export const now = () => performance.now() / 1000;

export class Pauses {
  faults = new Map();  // by incident id
  marks = new Map();  // by the number of pieces before the pause

  constructor(turn) {
    this.turn = turn;
  }

  note({time, incidents}) {
    for (const incident of incidents.filter(each => each.requests.includes(this.turn.id))) {
      // A status takes time to arrive, so the earliest estimate is the best.
      const start = Math.min(now() - (time - incident.time), this.faults.get(incident.id)?.start ?? Infinity);
      const end = start + (incident.recovery_seconds ?? Infinity);
      const seenOverAt = this.faults.get(incident.id)?.seenOverAt ?? (end < Infinity ? now() : null);
      this.faults.set(incident.id, {start, end, seenOverAt, cause: incident.cause});
    }
    this.draw();
  }

  draw() {
    if (!this.faults.size) return;
    const {sentAt, endedAt, pieces, reply} = this.turn;
    const times = [sentAt, ...pieces.map(piece => piece.time), endedAt ?? now()];
    const silences = times.slice(1).map((end, index) => ({start: times[index], end, index}));
    const pauses = Map.groupBy(this.faults.values(), fault => longestDuring(fault, silences));
    pauses.delete(undefined);

    const marks = new Map();
    for (const [silence, faults] of pauses) {
      const mark = this.marks.get(silence.index) ?? element("mark", ""), next = pieces[silence.index]?.node ?? null;
      mark.textContent = label(silence, faults, !next && !endedAt);
      mark.title = faults.map(fault => fault.cause).join("\n");
      if (!mark.isConnected || mark.nextSibling !== next) reply.insertBefore(mark, next);
      marks.set(silence.index, mark);
    }
    for (const [index, mark] of this.marks) if (!marks.has(index)) mark.remove();
    this.marks = marks;
  }
}

function longestDuring(fault, silences) {
  return silences
    .filter(({start, end}) => start <= fault.end && end >= fault.start)
    .sort((a, b) => (b.end - b.start) - (a.end - a.start))[0];
}

function label(silence, faults, isOpen) {
  // The wait for the first token also holds loading, queueing and prefill, which no fault caused.
  const isFirst = silence.index === 0;
  const cost = duration(isFirst ? recoverySeconds(faults, silence) : silence.end - silence.start);
  if (isOpen && faults.some(fault => fault.end === Infinity)) return `engine down · ${cost}`;
  const what = faults.length === 1 ? "engine fault" : `${faults.length} engine faults`;
  return `${what} · ${isFirst ? "recovery took" : "paused"} ${cost}`;
}

// Incidents overlap when an engine dies while it starts, and such time counts once.
function recoverySeconds(faults, silence) {
  let seconds = 0, countedUntil = silence.start;
  for (const fault of faults) {
    const end = Math.min(fault.end, silence.end);
    seconds += Math.max(0, end - Math.max(fault.start, countedUntil));
    countedUntil = Math.max(countedUntil, end);
  }
  return seconds;
}
