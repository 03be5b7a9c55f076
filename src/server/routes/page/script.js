"use strict";
const $ = (id) => document.getElementById(id);
const HINT = "Ctrl+Enter generates, and Escape stops.";
const UNREACHABLE = "The server cannot be reached. Check that it is running.";
const NOT_READY = { loading: "The server is still loading its Model.", draining: "The server is shutting down." };
const FIELDS = ["prompt", "system", "schema", "max-tokens", "temperature", "seed"];
// The API's fields, as this page calls them.
const NAMES = {
  max_tokens: "Max Tokens", temperature: "Temperature", seed: "Seed", prompt: "The Prompt", messages: "The chat",
  response_format: "The JSON Schema", structured_outputs: "The JSON Schema",
};

// All that the user typed or got, which outlives a reload. Each mode has its turns: what was `asked`, the
// `pieces` of the answer, and a `note` on how that ended.
const work = { Text: [], Chat: [], earlier: [], fields: {}, model: null, mode: null };
const scores = new WeakMap();
let running = null, key = "";
// Why nothing can be generated now, and what /health said when the Models were last listed.
let obstacle = UNREACHABLE, listed = null;

const mode = () => $("mode").value;
const plural = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;
const joined = (pieces) => pieces.map(({ text }) => text).join("");

// The only way that text enters the page, so none is ever read as markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function say(text, failed = false) {
  Object.assign($("status"), { textContent: text, className: failed ? "failed" : "" });
}

function save() {
  const edited = FIELDS.filter((id) => $(id).value !== $(id).defaultValue);
  work.fields = Object.fromEntries(edited.map((id) => [id, $(id).value]));
  // Scores take most of the room, so they go first when the browser has too little.
  for (const keep of [(_, value) => value, (name, value) => (name === "tokens" ? [] : value)]) {
    try {
      return sessionStorage.setItem("work", JSON.stringify(work, keep));
    } catch {}
  }
}

function restore() {
  try {
    Object.assign(work, JSON.parse(sessionStorage.getItem("work")));
  } catch {}
  for (const [id, value] of Object.entries(work.fields)) $(id).value = value;
  $("mode").value = work.mode ?? (work.Chat.length ? "Chat" : "Text");
  render();
}

function inPlainWords({ message, param, code }) {
  if (NOT_READY[code]) return NOT_READY[code];
  if (code === "overloaded") return "The server is too busy. Try again in a moment.";
  if (code === "context_length_exceeded" && mode() === "Chat") {
    return "The chat is too long for this Model. Shorten the message, or start a New chat.";
  }
  const text = message
    .replace(/\. This model's maximum.*/, "")
    .replace(/^\w+/, (word) => (word === param && NAMES[word]) || word)
    .replaceAll("max_tokens", NAMES.max_tokens);
  return `${text[0].toUpperCase()}${text.slice(1)}.`;
}

// Fetches with the key, which is kept only while the page is open, and asks for one if that is refused.
async function call(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === 401) {
    $("login").hidden = false;
    $("key").focus();
    if (!key) throw new Error("This server needs an API key.");
  }
  const error = (await response?.json().catch(() => null))?.error;
  if (error?.message) throw new Error(inPlainWords(error));
  throw new Error(response?.status < 500 ? `A proxy refused the request, with status ${response.status}.` : UNREACHABLE);
}

// The data of each server-sent event.
async function* events(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server broke before the end.");
    const whole = (held + value).split("\n\n");
    held = whole.pop();
    for (const data of whole.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(inPlainWords(chunk.error));
      yield chunk.choices[0];
    }
  }
}

// Each mode's route, its part of the body, and the pieces of a chunk. A piece has several Tokens only where
// they make one character together.
const MODES = {
  Text: {
    path: "v1/completions",
    body: (prompt) => ({ prompt, logprobs: 5 }),
    read: ({ text, logprobs: { tokens, token_logprobs, top_logprobs } }) => [{
      text,
      tokens: tokens.map((token, at) => ({ token, logprob: token_logprobs[at], top: Object.entries(top_logprobs[at]) })),
    }],
  },
  Chat: {
    path: "v1/chat/completions",
    body(content) {
      const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
      const earlier = work.Chat.flatMap(({ asked, pieces }) => [
        { role: "user", content: asked },
        { role: "assistant", content: joined(pieces.filter(({ isReasoning }) => !isReasoning)) },
      ]);
      return { messages: [...system, ...earlier, { role: "user", content }], logprobs: true, top_logprobs: 5 };
    },
    read({ delta, logprobs }) {
      const pair = ({ token, logprob }) => [token, logprob];
      const scored = (one) => ({ token: one.token, logprob: one.logprob, top: [...new Map([...one.top_logprobs, one].map(pair))] });
      return [
        { text: delta.reasoning_content, tokens: [], isReasoning: true },
        { text: delta.content, tokens: logprobs.content.map(scored) },
      ];
    },
  },
};

function show({ text, tokens, isReasoning }) {
  if (!isReasoning && $("output").lastChild.className === "reasoning") add($("output"), "br");
  const span = add($("output"), "span", text, isReasoning ? "reasoning" : tokens.length ? "token" : "");
  span.style.setProperty("--surprise", 1 - Math.exp(tokens.reduce((sum, { logprob }) => sum + logprob, 0)));
  scores.set(span, tokens);
}

// Draws the present mode's turns, and the earlier results.
function render() {
  const isChat = mode() === "Chat";
  select(null);
  $("restart").hidden = $("system-box").hidden = !isChat;
  $("output").replaceChildren();
  for (const { asked, pieces, note } of work[mode()]) {
    add($("output"), isChat ? "div" : "span", asked, isChat ? "user" : "");
    pieces.forEach(show);
    if (isChat && note) add($("output"), "span", note, "note");
  }
  $("output").scrollTop = $("output").scrollHeight;
  $("results").replaceChildren();
  // A chat stays readable while the Model has no such mode.
  const earlier = [...($("modes").hidden && !isChat ? transcript("Chat") : []), ...work.earlier];
  for (const text of earlier) add($("results"), "div", text);
  $("earlier").hidden = !earlier.length;
  $("earlier").firstChild.textContent = plural(earlier.length, "earlier result");
}

// A mode's turns as one text, in a list that is empty if it has none.
function transcript(name) {
  const written = ({ asked, pieces }) => (name === "Chat" ? `> ${asked}\n` : asked) + joined(pieces);
  return work[name].length ? [work[name].map(written).join("\n\n")] : [];
}

// Moves a mode's turns to the earlier results.
function shelve(name) {
  work.earlier.unshift(...transcript(name));
  work[name] = [];
}

// It comes once the server has accepted the request, so that a refused one changes nothing.
function begin(name, asked) {
  if (name === "Text") shelve(name);
  else if ($("prompt").value === asked) $("prompt").value = "";
  const turn = { asked, pieces: [], note: "" };
  work[name].push(turn);
  render();
  $("output").scrollIntoView({ block: "nearest" });
  return turn;
}

// Keeps the end of the output in sight through a `change`, unless the user has scrolled away from it.
function following(change) {
  const output = $("output"), { bottom } = output.getBoundingClientRect();
  const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
  change();
  if (!isAtEnd) return;
  output.scrollTop = output.scrollHeight;
  if (bottom > 0 && bottom < innerHeight + 100) output.scrollIntoView({ block: "nearest" });
}

function settings() {
  const text = $("schema").value.trim();
  let schema;
  try {
    schema = text ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new Error(`The JSON Schema is not valid JSON: ${error.message}`);
  }
  return {
    stream: true,
    model: $("choice").value,
    max_tokens: $("max-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    seed: $("seed").value ? $("seed").valueAsNumber : null,
    response_format: text ? { type: "json_schema", json_schema: { name: "answer", schema } } : null,
  };
}

async function generate() {
  const { signal } = (running = new AbortController());
  $("go").textContent = "Stop";
  say("Waiting for the first Token…");
  $("status").ariaBusy = true;
  let turn = null, note = "", speed = "No Tokens";
  try {
    // The server may have been restarted with another Model since the last look.
    await new Promise((resolve, reject) => refresh().then(resolve, (signal.onabort = reject)));
    if (obstacle) throw new Error(obstacle);
    const name = mode(), asked = $("prompt").value, { path, body, read } = MODES[name];
    const sent = { ...settings(), ...body(asked) }, start = performance.now();
    let count = 0, first = null;
    for await (const choice of events(path, sent, signal)) {
      turn ??= begin(name, asked);
      const pieces = read(choice), written = pieces.filter(({ text }) => text), elapsed = performance.now() - start;
      turn.pieces.push(...written);
      count += pieces.at(-1).tokens.length;
      first ??= elapsed;
      speed = `${plural(count, "Token")}, ${(1000 * count / elapsed).toFixed(1)} tokens/s, the first in ${first.toFixed(0)} ms`;
      say(speed);
      if (name === mode()) following(() => written.forEach(show));
      if (choice.finish_reason === "length") {
        note = count < sent.max_tokens ? "It was cut, since the Model's context is full." : "It was cut at Max Tokens: raise that for more.";
      }
    }
    say(`Done. ${speed}. ${note}`.trim());
  } catch (error) {
    note = signal.aborted ? "Stopped." : error.message;
    say(signal.aborted ? `Stopped. ${speed}` : note, !signal.aborted);
  }
  if (turn) turn.note = note;
  following(() => note && mode() === "Chat" && turn === work.Chat.at(-1) && add($("output"), "span", note, "note"));
  running = null;
  $("status").ariaBusy = false;
  $("go").textContent = "Generate";
  save();
}

// Shows the alternatives to a Token, or to none.
function select(span) {
  const tip = $("tip");
  document.querySelector(".current")?.classList.remove("current");
  tip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  tip.replaceChildren();
  const { token, top } = scores.get(span)[0];
  for (const [other, logprob] of top.sort((a, b) => b[1] - a[1])) {
    const row = add(tip, "div", "", other === token ? "chosen" : "");
    add(row, "span", JSON.stringify(other));
    add(row, "span", `${(100 * Math.exp(logprob)).toPrecision(3)}%`);
  }
  const box = span.getBoundingClientRect();
  tip.style.left = "0";
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(box.left, rightmost)) + scrollX}px`;
  tip.style.top = `${box.bottom + scrollY + 6}px`;
}

const fetchJson = async (path) => (await call(path, { signal: AbortSignal.timeout(10_000) })).json();

// Offers the Models that generate, and the modes that the chosen one has.
async function listModels() {
  const generators = (await fetchJson("v1/models")).data.filter(({ kind }) => kind === "generator");
  $("choice").replaceChildren(...generators.map(({ id }) => new Option(id, id, false, id === work.model)));
  $("models").hidden = generators.length < 2;
  $("form").hidden = !generators.length;
  if (!generators.length) throw new Error("No Model here generates text. Call POST /v1/embeddings or /v1/rerank.");
  const { chat_template } = await fetchJson(`tokenizer_info?${new URLSearchParams({ model: $("choice").value })}`);
  $("modes").hidden = !chat_template;
  $("mode").value = chat_template ? (work.mode ?? "Chat") : "Text";
  if ($("prompt").value === $("prompt").defaultValue) {
    $("prompt").value = $("prompt").defaultValue = chat_template ? "Why is the sky blue?" : "Once upon a time";
  }
  render();
}

async function look() {
  const asked = fetch("health", { signal: AbortSignal.timeout(10_000) });
  const health = await asked.then((response) => response.json()).catch(() => null);
  const trouble = health?.status === "ok" ? null : (NOT_READY[health?.status] ?? UNREACHABLE);
  const line = trouble ?? `${(health.models ?? [health.model]).join(", ")} on ${health.device}`;
  if ($("model").textContent !== line) Object.assign($("model"), { textContent: line, className: health ? "" : "failed" });
  const shown = [UNREACHABLE, ...Object.values(NOT_READY)].includes($("status").textContent);
  if (shown && $("status").textContent !== trouble) say(trouble ?? HINT, Boolean(trouble));
  if (trouble) {
    [obstacle, listed] = [trouble, null];
  } else if (listed !== JSON.stringify(health)) {
    obstacle = await listModels().then(() => null, (error) => error.message);
    if (obstacle) say(obstacle, true);
    listed = obstacle === UNREACHABLE ? null : JSON.stringify(health);
  }
}

// Looks at the server once any earlier look is over. With `anew`, it lists the Models again too.
let looking = Promise.resolve();
function refresh(anew = false) {
  return (looking = looking.then(() => {
    if (anew) listed = null;
    return look();
  }));
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  if (!running) generate();
};
$("go").onclick = (event) => {
  // The second click of a double one would undo the first.
  if (event.detail > 1 || running) event.preventDefault();
  if (event.detail <= 1) running?.abort();
};
$("choice").onchange = () => {
  work.model = $("choice").value;
  refresh(true);
};
$("mode").onchange = () => {
  work.mode = mode();
  render();
};
$("restart").onclick = () => {
  running?.abort();
  shelve("Chat");
  render();
};
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    if (!event.repeat) $("form").requestSubmit();
  } else if (event.key === "Escape") {
    running?.abort();
    select(null);
  }
};
$("output").onmouseover = (event) => select(event.target.closest(".token"));
$("output").onmouseleave = $("output").onblur = () => select(null);
$("output").onkeydown = (event) => {
  const tokens = [...$("output").querySelectorAll(".token")];
  const at = tokens.indexOf(document.querySelector(".current"));
  const to = { ArrowRight: at + 1, ArrowLeft: Math.max(at - 1, 0), Home: 0, End: tokens.length - 1 }[event.key];
  if (!tokens[to]) return;
  event.preventDefault();
  select(tokens[to]);
  $("tip").scrollIntoView({ block: "nearest" });
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
  $("login").hidden = true;
  say(HINT);
  $("prompt").focus();
  refresh(true);
};
// A phone may drop a hidden page without another event.
onpagehide = document.onvisibilitychange = save;

restore();
(function watch() {
  refresh().then(() => setTimeout(watch, obstacle ? 1000 : 3000));
})();
