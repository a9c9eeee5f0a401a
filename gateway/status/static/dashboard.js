// Draws the /status document.

import {$, bytes, clockTime, count, duration, element, plural, setList, setText, withState, words} from "./dom.js";

const CHART_S = 60, RATE_S = 1.5;
const NOTICES = {
  starting: "The model is loading. Requests wait for it; the server's log shows the progress.",
  unavailable: "No engine is ready. Requests wait and lose nothing; the incidents give the cause.",
  draining: "The server is stopping. It finishes the requests that it has, and takes no more.",
  unreachable: "The server does not answer. This page goes on trying.",
};

export function showState(state) {
  setText("state", state);
  withState($("state"), state);
  setText("notice", NOTICES[state] ?? "");
  $("notice").hidden = !NOTICES[state];
  document.body.classList.toggle("stale", state === "unreachable");
  document.title = `Selfright: ${state}`;
}

export function showStatus(status) {
  $("quarantine").hidden = !status.quarantined.length;
  setText("model", status.model);
  setText("about", `Version ${status.version} · up ${duration(status.time - status.started_at)} · `);
  showLoad(status);
  showThroughput(status);
  setList("engines", status.engines.map((engine, index) => ({...engine, index})), drawEngine);
  setList("incidents", [...status.incidents].reverse(), drawIncident);
  setList("quarantined", status.quarantined.slice(-20).reverse(), drawConviction);
  const refusals = Object.entries(status.refusals).sort((a, b) => b[1] - a[1]);
  setList("refusals", refusals.map(([code, number]) => [code, number, number / refusals[0][1]]), drawRefusal);
}

// An embedding model generates nothing, so its work is the tokens that it reads.
const tokensOf = ({embedding_size, totals}) => embedding_size ? totals.prompt_tokens : totals.generation_tokens;

function showLoad(status) {
  const {load, totals} = status;
  setText("generated", `${count(tokensOf(status))} in all`);
  $("cache").parentElement.hidden = status.engines.some(engine => engine.cache_bytes === 0);  // an encoder has none
  setText("running", count(load.running));
  setText("finished", `${count(totals.finished)} finished`);
  setText("waiting", count(load.waiting));
  setText("slots", `${count(load.slots_taken)} of ${plural(load.slots, "slot")}`);
  setText("cache", load.cache_usage > 0 && load.cache_usage < 0.01 ? "<1%" : `${count(100 * load.cache_usage)}%`);
  setText("cache-size", load.cache_tokens ? `of ${plural(load.cache_tokens, "token")}` : "not sized yet");
  setText("resumed", count(totals.resumed));
  setText("faults", `through ${plural(totals.faults, "fault")}`);
  $("slots-bar").style.width = `${100 * load.slots_taken / (load.slots || 1)}%`;
  $("cache-bar").style.width = `${100 * load.cache_usage}%`;
}

let samples = [];

function showThroughput(status) {
  const {time, started_at, incidents} = status;
  samples = samples.filter(sample => sample.startedAt === started_at && sample.time > time - CHART_S);
  const tokens = tokensOf(status);
  const base = samples.findLast(sample => sample.time <= time - RATE_S) ?? samples[0];
  const rate = base && time > base.time ? (tokens - base.tokens) / (time - base.time) : 0;
  samples.push({time, tokens, rate, startedAt: started_at});

  const peak = Math.max(...samples.map(sample => sample.rate));
  const x = when => 100 - 100 * (time - when) / CHART_S;
  const points = samples.map(sample => `${x(sample.time)},${99 - 92 * sample.rate / (peak || 1)}`).join(" ");
  const faults = incidents.filter(incident => incident.time > time - CHART_S);
  $("curve").setAttribute("d", `M${points}`);
  $("area").setAttribute("d", `M${x(samples[0].time)},100 ${points} 100,100`);
  $("fault-lines").setAttribute("d", faults.map(fault => `M${x(fault.time)},0 v100`).join(" "));
  setText("rate", count(rate));
  setText("chart-start", `${CHART_S} s ago`);
  setText("peak", `peak ${count(peak)} tokens a second`);
}

function drawEngine(engine) {
  const pids = engine.pids.length && `pid ${engine.pids.join(", ")}`;
  const standby = engine.standby && (engine.standby.state === "none" ? "no standby" : `standby ${engine.standby.state}`);
  const work = [plural(engine.num_requests, "request"), plural(engine.restarts, "restart"), pids, standby];
  const memory = engine.device && `weights ${bytes(engine.weight_bytes)} · cache ${bytes(engine.cache_bytes)}`;
  const state = withState(element("span", "state", engine.state), engine.state);
  return element("li", "",
    element("p", "spread", element("b", "", `Engine ${engine.index}`), state),
    element("p", "faint", work.filter(Boolean).join(" · ")),
    element("p", "faint", engine.device ?? "not running"),
    element("p", "faint", memory));
}

function drawIncident(incident) {
  const isOver = incident.recovery_seconds !== null;
  const cure = incident.restarted ? "replaced" : "cured in place";
  const outcome = isOver ? `${cure} in ${duration(incident.recovery_seconds)}` : "is recovering";
  const details = [
    incident.requests.length && `Requests: ${incident.requests.join(", ")}`,
    incident.file && `To replay: ${incident.file}`,
    ...incident.last_output,
  ].filter(Boolean).join("\n");
  const item = element("li", "",
    element("p", "spread", element("b", "", words(incident.kind)), element("small", "", clockTime(incident.time))),
    element("p", "faint", incident.cause),
    element("p", "outcome", `Engine ${incident.engine} ${outcome} · ${plural(incident.num_requests, "request")} aboard`),
    details && element("details", "faint", element("summary", "", "Details"), element("pre", "", details)));
  return withState(item, isOver ? "ready" : "recovering");
}

function drawConviction({request_id, kind, cause, expires_at}) {
  return element("li", "",
    element("p", "spread", element("b", "", request_id), element("small", "", `until ${clockTime(expires_at)}`)),
    element("p", "faint", `${words(kind)}: ${cause}`));
}

function drawRefusal([code, number, share]) {
  const fill = element("div", "");
  fill.style.width = `${100 * share}%`;
  return element("li", "", element("p", "spread", code, element("b", "", count(number))), element("div", "bar", fill));
}
