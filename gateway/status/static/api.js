// Calls to the server. Every failure becomes an error whose message can be shown as it is.

export const NO_ANSWER = "The server does not answer.";
const CUT = "The connection to the server ended before the reply did.";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Routes are relative, so that the page works behind a proxy that adds a prefix.
export async function call(route, {body, headers = {}, signal} = {}) {
  const key = sessionStorage.getItem("key");
  // A header holds bytes, one to a character.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(route, {method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal})
    .catch(() => { throw new Error(NO_ANSWER); });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const fromProxy = `The request did not reach the server: a proxy answered HTTP ${response.status}.`;
  throw new Refusal(answer?.error?.message ?? fromProxy, response.status);
}

export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "";;) {
    const {done, value} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error(CUT);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(each => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
