// One question and its streamed reply.

import {NO_ANSWER, call, eventsOf} from "./api.js";
import {duration, element, plural} from "./dom.js";
import {Pauses, now} from "./pauses.js";

const WAITS = {
  starting: "Waiting for the model to load…",
  recovering: "Waiting for the engine to restart…",
  unavailable: "Waiting for the engine to restart…",
  unreachable: `${NO_ANSWER} Still waiting…`,
};

export class Turn {
  id = `page-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
  // The server holds faults against identical requests. A seed of its own keeps each turn apart from the others.
  seed = crypto.getRandomValues(new Uint32Array(1))[0];
  stopper = new AbortController();
  pauses = new Pauses(this);
  pieces = [];
  answer = "";
  error = null;
  sentAt = now();
  endedAt = null;
  reply = element("p", "reply");
  footnote = element("p", "faint");

  constructor({text, image}) {
    this.content = image ? [{type: "image_url", image_url: image}, {type: "text", text}] : text;
    const thumbnail = image && Object.assign(new Image(), {src: image.url, alt: "The image that was sent"});
    this.node = element("li", "", element("p", "question", thumbnail, text), this.reply, this.footnote);
  }

  async run(fields, onPiece) {
    const body = {...fields, seed: this.seed, stream: true, stream_options: {include_usage: true}};
    const {signal} = this.stopper, facts = [`seed ${this.seed}`];
    let finishReason = null;
    try {
      const response = await call("v1/chat/completions", {body, headers: {"X-Request-Id": this.id}, signal});
      for await (const {choices: [choice], usage} of eventsOf(response)) {
        const {content, reasoning} = choice?.delta ?? {};
        finishReason ??= choice?.finish_reason;
        if (content || reasoning) {
          this.add(content, reasoning);
          if (!finishReason) onPiece();
        }
        if (!usage) continue;
        facts.unshift(`${plural(usage.completion_tokens, "token")} in ${duration(now() - this.sentAt)}`);
        if (finishReason === "length") this.say("warning", whyCut(usage.completion_tokens, fields.max_tokens));
      }
    } catch (error) {
      if (signal.aborted) facts.push("stopped");
      else this.say("error", (this.error = error).message);
    }
    this.endedAt = now();
    this.footnote.textContent = facts.join(" · ");
    this.footnote.hidden = Boolean(this.error) && !this.pieces.length;
    this.pauses.draw();
  }

  add(content, reasoning) {
    const node = content ? new Text(this.answer ? content : content.trimStart()) : element("span", "thought", reasoning);
    this.answer += content ?? "";
    this.reply.append(node);
    this.pieces.push({node, time: now()});
    if (this.pieces.length === 1) this.showState("ready");
  }

  say(tone, text) {
    this.footnote.before(element("p", tone, text));
  }

  showState(state) {
    const usual = this.pieces.length ? `seed ${this.seed}` : "Waiting for the first token…";
    // With replicas, or just after a restart, a reply can flow whatever the state.
    const isSilent = now() - (this.pieces.at(-1)?.time ?? -Infinity) > 1;
    this.footnote.textContent = (isSilent && WAITS[state]) || usual;
  }
}

function whyCut(numTokens, maxTokens) {
  return numTokens < maxTokens
    ? `Cut off at ${plural(numTokens, "token")}, by a limit of the server's.`
    : `Cut off at ${plural(maxTokens, "token")}. Raise Max tokens for a longer reply.`;
}
