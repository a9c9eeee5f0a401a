// The chat: its turns, its buttons and the crash button.

import {$, setText} from "./dom.js";
import * as draft from "./draft.js";
import {Drill} from "./drill.js";
import {Turn} from "./turn.js";

const PIECES_BEFORE_CRASH = 16;
const DRILL_HINT = "Watch the reply pause and go on. If none is under way, this starts one first.";

// Every turn is shown and sent until Clear. The server refuses a chat that outgrows the model's context.
let turns = [], active = null, drill = null;
let state = null, status = null;

export const isBusy = () => active !== null;

export function showState(newState) {
  state = newState;
  active?.showState(state);
}

export function showStatus(newStatus) {
  status = newStatus;
  $("attach").hidden = !status.accepts_images;
  $("drill").hidden = !status.fault_injection;
  turns.forEach(turn => turn.pauses.note(status));
  showDrill();
}

function showDrill() {
  $("crash").disabled = drill !== null && !drill.isOver;
  setText("drill-note", drill?.describe(status) ?? DRILL_HINT);
}

function setActive(turn) {
  active = turn;
  $("send").disabled = $("clear").disabled = isBusy();
  $("stop").disabled = !isBusy();
  showDrill();
  $("chat").dispatchEvent(new Event("busychange"));
}

async function ask(defaultText, fields = {}) {
  const typed = draft.take();
  const turn = new Turn({...typed, text: typed.text || (typed.image ? "Describe this image." : defaultText)});
  const history = turns.filter(each => each.pieces.length).flatMap(each => [
    {role: "user", content: each.content}, {role: "assistant", content: each.answer},
  ]);
  turns.push(turn);
  turn.showState(state);
  $("turns").append(turn.node);
  $("transcript").scrollTop = 0;
  drill = null;
  setActive(turn);

  const messages = [...history, {role: "user", content: turn.content}];
  await turn.run({messages, max_tokens: $("length").valueAsNumber, ...fields}, () => drill?.advance());
  setText("ask-error", "");
  if (history.length && [400, 413].includes(turn.error?.status)) {
    turn.say("warning", "Earlier turns are sent too. Clear starts a new chat, and keeps what is in the box.");
  }
  const isUnanswered = !turn.pieces.length && (turn.error || turn.stopper.signal.aborted);
  if (isUnanswered && (typed.text || typed.image)) {
    draft.putBack(typed);
    turn.say("warning", "Your message is back in the box.");
  }
  setActive(null);
}

// The second click of a double click would start another reply if the first had ended already.
const isRepeat = click => click.detail > 1;

$("crash").onclick = event => {
  if (isRepeat(event)) return;
  let afterPieces = 1;
  if (!active) {
    if (!$("ask").reportValidity()) return;
    // min_tokens keeps a terse model talking until the fault has struck.
    const minTokens = Math.ceil($("length").valueAsNumber / 2);
    afterPieces = Math.min(PIECES_BEFORE_CRASH, Math.ceil(minTokens / 4));
    ask("Tell me a story about a lifeboat in a storm.", {min_tokens: minTokens});
  }
  drill = new Drill(active, $("fault").value, afterPieces);
  drill.advance();
  showDrill();
};
$("send").onclick = event => {
  if (isRepeat(event)) event.preventDefault();
};
$("ask").onsubmit = event => {
  event.preventDefault();
  if (!active) ask($("prompt").placeholder);
  else if ($("prompt").value) setText("ask-error", "Not sent yet: wait for the reply, or stop it.");
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) $("ask").requestSubmit();
};
$("stop").onclick = () => active?.stopper.abort();
$("clear").onclick = () => {
  turns = [];
  drill = null;
  $("turns").replaceChildren();
  showDrill();
};
// The browser may keep a page that was left, and with it the request, for its Back button.
window.onpagehide = () => active?.stopper.abort();
