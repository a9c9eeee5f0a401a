// Watches the server, and asks for its key if it has one.

import {call} from "./api.js";
import * as chat from "./chat.js";
import * as dashboard from "./dashboard.js";
import {$, setText} from "./dom.js";

const POLL_MS = 1000, CHAT_POLL_MS = 250, POLL_TIMEOUT_MS = 5000;

let pollTimer = 0, isPolling = false;
let wasLetIn = false;  // the last poll got the status

async function get(route) {
  const response = await call(route, {signal: AbortSignal.timeout(POLL_TIMEOUT_MS)});
  return response.json();
}

// The status, or only the state if the page lacks a key. Asking without one would count as a refusal.
async function look() {
  try {
    if (!wasLetIn && !sessionStorage.getItem("key")) {
      const {state, needs_key} = await get("page/access");
      if (needs_key) return {state, isLocked: true};
    }
    const status = await get("status");
    return {state: status.state, status};
  } catch (error) {
    if (error.status !== 401) return {state: "unreachable"};
    setText("key-error", sessionStorage.getItem("key") ? "That key was refused." : "");
    sessionStorage.removeItem("key");
    return {state: $("state").textContent, isLocked: true};
  }
}

async function poll() {
  if (isPolling) return;
  clearTimeout(pollTimer);
  isPolling = true;
  const {state, status, isLocked} = await look();
  isPolling = false;
  wasLetIn = Boolean(status);
  pollTimer = setTimeout(poll, chat.isBusy() ? CHAT_POLL_MS : POLL_MS);
  dashboard.showState(state);
  chat.showState(state);
  if (isLocked) askForKey();
  if (status) showStatus(status);
}

function askForKey() {
  if (!$("unlock").hidden) return;
  $("main").hidden = true;
  $("unlock").hidden = false;
  $("key").focus();
}

function showStatus(status) {
  $("unlock").hidden = true;
  $("main").hidden = false;
  $("chat").hidden = Boolean(status.embedding_size);
  $("embeddings").hidden = !status.embedding_size;
  setText("vectors", `This model does not chat. It turns each text into ${status.embedding_size} numbers.`);
  dashboard.showStatus(status);
  chat.showStatus(status);
}

$("unlock").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  $("key").value = "";
  setText("key-error", "");
  poll();
};
$("chat").addEventListener("busychange", poll);

poll();
