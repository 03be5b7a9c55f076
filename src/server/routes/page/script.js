"use strict";
const $ = (id) => document.getElementById(id);
const HINT = $("status").textContent;
const UNREACHABLE = "The server cannot be reached. Check that the server is running.";
const NOT_READY = { loading: "The server is still loading its Model.", draining: "The server is shutting down." };
const STOPPED = "Stopped.", LEFT = "Stopped, because the page was reloaded or left.";
// This page's label for each API field.
const NAMES = {
  max_tokens: "Max Tokens", temperature: "Temperature", seed: "Seed", prompt: "The Prompt", messages: "The chat",
  structured_outputs: "The JSON Schema", state: "The text",
};

// The Model's card from /v1/models, the current run's AbortController, and the reason why no run can start.
let model = null, running = null, obstacle = UNREACHABLE;

const mode = () => $("mode").value;
// questions.js has the rest of this mode.
const isAsking = () => mode() === "Questions";
const plural = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;
const joined = (pieces) => pieces.map(({ text }) => text).join("");
const content = ({ pieces }) => joined(pieces.filter(({ isReasoning }) => !isReasoning));
const sentences = (...parts) => parts.filter(Boolean).join(" ");

// The only way that text enters the page, so no text is ever read as markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function say(text, isFailure = false, line = $("status")) {
  if (line.textContent !== text) line.textContent = text;
  line.classList.toggle("failed", isFailure);
}

// ---- The user's work, which survives a reload

// Each mode has its turns: what was `asked`, the `pieces` of the answer, its `author` and `seed`, and a `note` on how
// the answer ended, which is null until then. `fields` has only the fields that the user has edited or sent.
const work = { Text: [], Chat: [], earlier: [], fields: {}, model: null, mode: null };

// Stores the work in sessionStorage. Returns false if the browser refuses.
function save() {
  // Logprobs take most of the space, so the second attempt leaves them out.
  for (const keep of [(_, value) => value, (name, value) => (name === "tokens" ? [] : value)]) {
    try {
      sessionStorage.setItem("work", JSON.stringify(work, keep));
      return true;
    } catch {}
  }
  return false;
}

function restore() {
  try {
    Object.assign(work, JSON.parse(sessionStorage.getItem("work")));
  } catch {}
  for (const [id, value] of Object.entries(work.fields)) $(id).value = value;
  for (const turn of [...work.Text, ...work.Chat]) turn.note ??= LEFT;
  $("mode").value = work.mode ?? (work.Chat.length ? "Chat" : "Text");
}

const byline = ({ author, seed }) => [author, seed !== undefined && `seed ${seed}`].filter(Boolean).join(", ");

// Returns [text] with all of a mode's turns, or [] if the mode has none.
function transcript(name) {
  const written = (turn) => {
    const reasoning = joined(turn.pieces.filter(({ isReasoning }) => isReasoning));
    const opening = name === "Chat" ? `> ${turn.asked}\n${reasoning && `(Reasoning: ${reasoning})\n`}` : turn.asked;
    return `${opening}${content(turn)}\n— ${sentences(`${byline(turn)}.`, turn.note ?? STOPPED)}`;
  };
  return work[name].length ? [work[name].map(written).join("\n\n")] : [];
}

// Moves a mode's turns to the earlier results.
function shelve(name) {
  work.earlier.unshift(...transcript(name));
  work[name] = [];
}

// ---- Calling the server

// Turns an API error into an Error with the same `code`, and a message that uses this page's labels.
function refusal({ message, param, code }) {
  const text = message
    .replace(/\. This model's maximum.*|\.$/, "")
    .replace(/^\w+/, (word) => (word === param && NAMES[word]) || word)
    .replace(/(?<![\w"`/])max_tokens\b/g, NAMES.max_tokens);
  const known = {
    ...NOT_READY,
    overloaded: "The server is too busy. Try again in a moment.",
    missing_api_key: "This server needs an API key.",
  };
  return Object.assign(new Error(known[code] ?? `${text[0].toUpperCase()}${text.slice(1)}.`), { code });
}

// The Error for a failed fetch. `body` is the response's JSON, if any.
function failure(response, body) {
  if (!response) return new Error(UNREACHABLE);
  if (body?.error?.message) return refusal(body.error);
  const status = `${response.status} ${response.statusText}`.trim();
  return new Error(NOT_READY[body?.status] ?? `The server, or a proxy in front of it, answered ${status} and gave no reason.`);
}

function askForKey(error) {
  $("login").hidden = false;
  $("key").focus();
  $("key").select();
  return Object.assign(error, { needsKey: true });
}

// Fetches with the API key from its input field, and asks for a key after a 401. The key is never saved.
async function call(path, { body, signal = AbortSignal.timeout(10_000) } = {}) {
  const key = $("key").value.trim(), headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (/[^ -~]/.test(key)) throw askForKey(new Error("The API key has a character that is not ASCII."));
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => null);
  if (response?.ok) {
    $("login").hidden = true;
    return response;
  }
  const error = failure(response, await response?.json().catch(() => null));
  throw response?.status === 401 ? askForKey(error) : error;
}

const fetchJson = async (path, options) => (await call(path, options)).json();

// Yields each chunk of a stream with its arrival time.
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server broke before the end of the answer.");
    const lines = (held + value).split("\n"), time = performance.now();
    held = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw refusal(chunk.error);
      yield { chunk, time };
    }
  }
}

function messages(turns, asked) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const history = turns.flatMap((turn) => [{ role: "user", content: turn.asked }, { role: "assistant", content: content(turn) }]);
  return [...system, ...history, { role: "user", content: asked }];
}

// Each mode's route, its part of the body, and how to read a choice of its stream. With no `temperature`, the server
// uses the Model's default.
const MODES = {
  Text: {
    path: "v1/completions",
    sample: "Once upon a time",
    temperature: 0.8,
    body: (prompt) => ({ prompt, logprobs: 5 }),
    read: ({ text, logprobs: { tokens, token_logprobs, top_logprobs } }) => ({
      texts: [{ text }],
      tokens: tokens.map((token, at) => ({ token, logprob: token_logprobs[at], top: Object.entries(top_logprobs[at]) })),
    }),
  },
  Chat: {
    path: "v1/chat/completions",
    sample: "Why is the sky blue?",
    temperature: null,
    body: (asked) => ({ messages: messages(work.Chat, asked), logprobs: true, top_logprobs: 5 }),
    read({ delta, logprobs }) {
      const pair = ({ token, logprob }) => [token, logprob];
      const scored = (one) => ({ token: one.token, logprob: one.logprob, top: [...new Map([...one.top_logprobs, one].map(pair))] });
      return {
        texts: [{ text: delta.reasoning_content, isReasoning: true }, { text: delta.content }],
        tokens: logprobs.content.map(scored),
      };
    },
  },
};

// ---- Checking the JSON Schema

const words = (text) => text.trim().split(/\s+/);
// JSON Schema's keywords. NESTING ones hold subschemas, NAMING ones map names to subschemas, RULES are the other
// constraints, and INERT ones constrain nothing.
const NESTING = words(`allOf anyOf oneOf not if then else items prefixItems additionalItems unevaluatedItems contains
  additionalProperties unevaluatedProperties propertyNames`);
const NAMING = words("properties patternProperties dependentSchemas $defs definitions");
const RULES = words(`type enum const format pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum
  multipleOf minItems maxItems uniqueItems minContains maxContains required dependentRequired dependencies minProperties
  maxProperties $ref $dynamicRef $recursiveRef`);
const INERT = words(`$schema $id id $anchor $dynamicAnchor $recursiveAnchor $vocabulary $comment $defs definitions title
  description default examples deprecated readOnly writeOnly contentEncoding contentMediaType contentSchema discriminator`);
const KEYWORDS = new Set([...NESTING, ...NAMING, ...RULES, ...INERT]);

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

// The unknown keywords of a schema and its subschemas, except extensions, which by convention start with "x-".
function strayWords(schema) {
  if (!isObject(schema)) return [];
  return Object.entries(schema).flatMap(([word, value]) => {
    if (NESTING.includes(word)) return [value].flat().flatMap(strayWords);
    if (NAMING.includes(word)) return Object.values(value ?? {}).flatMap(strayWords);
    return KEYWORDS.has(word) || word.startsWith("x-") ? [] : [word];
  });
}

// Throws unless the text is a schema. Returns a warning if a part of the schema has no effect.
function checkSchema(text) {
  let schema;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    throw new Error(`The JSON Schema is not valid JSON: ${error.message}`);
  }
  const isRule = (word) => KEYWORDS.has(word) && !INERT.includes(word);
  if (!isObject(schema) || (Object.keys(schema).length && !Object.keys(schema).some(isRule))) {
    const example = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}';
    throw new Error(`The JSON Schema has no keyword that shapes the answer. A schema looks like ${example}.`);
  }
  const stray = [...new Set(strayWords(schema))].map((word) => JSON.stringify(word));
  return stray.length ? `JSON Schema has no keyword ${stray.join(" or ")}, so that part of the schema had no effect.` : "";
}

// ---- The output

// The Tokens of each span. A span has several Tokens when they form one character together.
const scores = new WeakMap();
const likelihood = (tokens) => Math.exp(tokens.reduce((sum, { logprob }) => sum + logprob, 0));
// Whether the output scrolls to its end as it grows. Scrolling up turns this off.
let isFollowing = true, lastScrollTop = 0;

function showPiece(answer, { text, tokens, isReasoning = false }) {
  if (!isReasoning && answer.lastElementChild?.matches(".reasoning")) add(answer, "br");
  const span = add(answer, "span", text);
  span.classList.toggle("reasoning", isReasoning);
  span.classList.toggle("token", tokens.length > 0);
  span.classList.toggle("newline", text.startsWith("\n"));
  span.style.setProperty("--surprise", 1 - likelihood(tokens));
  scores.set(span, tokens);
}

// showTurn only appends to a turn's view, so that text which the user has selected stays selected.
const views = new WeakMap();
function showTurn(turn) {
  const view = views.get(turn);
  if (!view) return;
  for (; view.shown < turn.pieces.length; view.shown++) showPiece(view.answer, turn.pieces[view.shown]);
  say(byline(turn), false, view.author);
  say(turn.note ?? "", Boolean(turn.hasFailed), view.note);
}

// On a narrow screen the settings are folded away, so their heading names the ones that shape an answer.
function showGist() {
  const isChat = mode() === "Chat", isSet = (id) => $(id).value.trim();
  const gist = [mode(), isChat && isSet("system") && "system message", isSet("schema") && "JSON Schema", isSet("seed") && "seed"];
  $("gist").textContent = isAsking() ? mode() : gist.filter(Boolean).join(", ");
}

function showAction() {
  $("go").textContent = running ? "Stop" : isAsking() ? "Ask" : "Generate";
}

// Draws the current mode's controls and turns, and the earlier results.
function render() {
  const isChat = mode() === "Chat", { sample, temperature } = isAsking() ? { sample: SAMPLE_TEXT } : MODES[mode()];
  select(null);
  showGist();
  showAction();
  $("asking").hidden = !isAsking();
  $("prompt-label").textContent = isAsking() ? "Text to ask about" : "Prompt";
  for (const part of document.querySelectorAll(".generating")) part.hidden = isAsking();
  // A wrong value in a hidden field would otherwise block the form.
  for (const field of document.querySelectorAll(".generating input")) field.disabled = isAsking();
  $("restart").hidden = $("system-box").hidden = !isChat;
  $("temperature").placeholder = temperature ?? "Model's own";
  if (!("prompt" in work.fields) && $("prompt").value !== sample) $("prompt").value = sample;
  $("output").replaceChildren();
  for (const turn of isAsking() ? [] : work[mode()]) {
    const box = add($("output"), "div", "", "turn");
    if (isChat) add(box, "div", turn.asked, "user");
    const answer = add(box, "div", isChat ? "" : turn.asked, "answer");
    const author = add(box, "div", "", "author"), note = Object.assign(add(box, "div", "", "note"), { ariaLive: "polite" });
    views.set(turn, { answer, author, note, shown: 0 });
    showTurn(turn);
  }
  $("results").replaceChildren();
  // If the chosen Model cannot chat, the chat is shown among the earlier results.
  const earlier = [...($("modes").hidden && !isChat ? transcript("Chat") : []), ...work.earlier];
  for (const text of earlier) add($("results"), "div", text);
  $("earlier").hidden = isAsking() || !earlier.length;
  $("earlier").firstChild.textContent = plural(earlier.length, "earlier result");
}

function follow() {
  if (isFollowing && !isAsking()) $("sheet").scrollTop = $("sheet").scrollHeight;
  placeTip();
}

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = $("sheet");
  isFollowing = scrollHeight - scrollTop - clientHeight < 2 || (isFollowing && scrollTop >= lastScrollTop);
  lastScrollTop = scrollTop;
  placeTip();
}

// ---- A Token's alternatives

const current = () => document.querySelector(".current");

function percent(probability) {
  if (probability > 0.999) return ">99.9%";
  return probability < 0.0001 ? "<0.01%" : `${(100 * probability).toPrecision(3)}%`;
}

function isInSight(span) {
  const box = span.getBoundingClientRect(), sheet = $("sheet").getBoundingClientRect();
  return box.bottom > sheet.top && box.top < sheet.bottom;
}

// Shows the alternatives to the Token in `span`, or hides them if `span` is null.
function select(span) {
  const tip = $("tip");
  if (span === current()) return;
  current()?.classList.remove("current");
  tip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  tip.replaceChildren();
  const tokens = scores.get(span), [{ token, top }] = tokens;
  if (tokens.length > 1) add(tip, "p", `${tokens.length} Tokens, together ${percent(likelihood(tokens))}. The first:`);
  for (const [other, logprob] of top.sort((a, b) => b[1] - a[1])) {
    const row = add(tip, "div", "", other === token ? "chosen" : "");
    add(row, "span", JSON.stringify(other));
    add(row, "span", percent(Math.exp(logprob)));
  }
  placeTip();
}

// Puts the alternatives under their Token, or above the Token if there is no room below.
function placeTip() {
  const span = current(), tip = $("tip"), GAP = 6;
  if (!span) return;
  if (!isInSight(span)) return select(null);
  const box = span.getBoundingClientRect(), { clientWidth, clientHeight } = document.documentElement;
  const fitsBelow = box.bottom + tip.offsetHeight + 2 * GAP <= clientHeight;
  tip.style.left = `${Math.max(GAP, Math.min(box.left, clientWidth - tip.offsetWidth - GAP))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + GAP : Math.max(GAP, box.top - tip.offsetHeight - GAP)}px`;
}

function selectByKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const tokens = [...$("output").querySelectorAll(".token")], at = tokens.indexOf(current());
  const moves = {
    ArrowRight: () => (at < 0 ? tokens.find(isInSight) : tokens[at + 1]),
    ArrowLeft: () => (at < 0 ? tokens.findLast(isInSight) : tokens[at - 1]),
    Home: () => tokens[0],
    End: () => tokens.at(-1),
  };
  const span = moves[event.key]?.();
  if (!span) return;
  event.preventDefault();
  span.scrollIntoView({ block: "nearest" });
  noteScroll();
  select(span);
}

// ---- A run

// Counts and times a stream's Tokens. The speed leaves out the wait for the first Tokens, which is queueing and prefill.
class Meter {
  start = performance.now();
  count = 0;
  isCached = false;
  first = null;
  speed = null;

  add(count, time) {
    if (!count) return;
    this.count += count;
    if (!this.first || this.first.time === time) this.first = { count: this.count, time };
    else this.speed = (1000 * (this.count - this.first.count)) / (time - this.first.time);
  }

  toString() {
    const tokens = plural(this.count, "Token");
    if (this.isCached) return `${tokens}, from the server's response cache.`;
    if (!this.first) return `${tokens}.`;
    const speed = this.speed === null ? "" : `, then ${this.speed.toFixed(1)} tokens/s`;
    return `${tokens}, the first in ${(this.first.time - this.start).toFixed(0)} ms${speed}.`;
  }
}

function settings(name) {
  const number = (id) => ($(id).value ? $(id).valueAsNumber : null), schema = $("schema").value.trim();
  return {
    stream: true,
    stream_options: { include_usage: true },
    model: model.id,
    max_tokens: number("max-tokens"),
    temperature: number("temperature") ?? MODES[name].temperature,
    seed: number("seed"),
    // The schema goes as text, since JavaScript would round long numbers and reorder names such as "2024".
    structured_outputs: schema ? { json: schema } : null,
  };
}

// Why an answer ended with `length`.
function whyCut({ completion_tokens, total_tokens }, maxTokens, context) {
  if (total_tokens >= context) return `The answer was cut, because the Model's context of ${context} Tokens is full.`;
  if (completion_tokens >= maxTokens) return "The answer was cut at Max Tokens. Raise Max Tokens for more.";
  return `The answer was cut at the server's limit of ${plural(completion_tokens, "Token")} (--max-tokens-limit).`;
}

// A message that says which part of a chat is too long for the context.
async function whyTooLong(asked, { id, max_model_len }) {
  const context = `the Model's context of ${max_model_len} Tokens`, system = $("system").value.trim();
  if (work.Chat.length) {
    const alone = await fetchJson("tokenize", { body: { model: id, messages: messages([], asked) } });
    if (alone.count < max_model_len) return `The chat has outgrown ${context}. Start a New chat, or shorten the Prompt.`;
  }
  if (!system) return `The Prompt does not fit ${context}. Shorten the Prompt.`;
  const longer = system.length > asked.length ? "system message" : "Prompt";
  return `The system message and the Prompt do not fit ${context}. Shorten the ${longer}.`;
}

// A turn begins once the server has accepted the request, so that a refused request changes nothing.
function begin(name, asked, author) {
  if (name === "Text") shelve(name);
  else if ($("prompt").value === asked) $("prompt").value = work.fields.prompt = "";
  const turn = { asked, author, pieces: [], note: null };
  work[name].push(turn);
  $("earlier").open = false;
  $("settings").open = WIDE.matches;
  render();
  isFollowing = true;
  follow();
  return turn;
}

// Requests an answer and shows it as it streams. `run` gets the turn and the meter, so the caller has them after an error.
async function answer(run, signal) {
  const asked = (work.fields.prompt = $("prompt").value), schema = $("schema").value.trim();
  const isForQuestions = isAsking(), warning = !isForQuestions && schema && checkSchema(schema);
  // Since the last poll, the user may have typed a key, or the server may have been restarted with another Model.
  await new Promise((resolve, reject) => refresh(true).then(resolve, (signal.onabort = reject)));
  if (obstacle) throw new Error(obstacle);
  if (isForQuestions || isAsking()) return decide(asked, signal);
  const name = mode(), card = model, { path, body, read } = MODES[name], sent = { ...settings(name), ...body(asked) };
  const meter = (run.meter = new Meter());
  const response = await call(path, { body: sent, signal }).catch(async (error) => {
    if (name !== "Chat" || error.code !== "context_length_exceeded") throw error;
    throw new Error(await whyTooLong(asked, card).catch(() => error.message));
  });
  meter.isCached = response.headers.get("x-cache") === "hit";
  let isCut = false, ending = "";
  for await (const { chunk, time } of chunks(response)) {
    signal.throwIfAborted();
    const turn = (run.turn ??= begin(name, asked, chunk.model));
    for (const choice of chunk.choices) {
      const { texts, tokens } = read(choice), written = texts.filter(({ text }) => text);
      turn.pieces.push(...written.map((piece) => ({ ...piece, tokens: piece === written.at(-1) ? tokens : [] })));
      turn.seed = choice.seed;
      meter.add(tokens.length, time);
      isCut = choice.finish_reason === "length";
    }
    if (chunk.usage) {
      meter.count = chunk.usage.completion_tokens;
      if (isCut) ending = whyCut(chunk.usage, sent.max_tokens, card.max_model_len);
      else if (!content(turn)) ending = "The Model ended its answer without any text.";
    }
    showTurn(turn);
    say(`${meter}`);
  }
  return sentences(ending, warning);
}

async function generate() {
  const { signal } = (running = new AbortController()), run = { turn: null, meter: null };
  showAction();
  say(isAsking() ? "Waiting for the answers…" : "Waiting for the first Token…");
  $("status").ariaBusy = true;
  const { verdict, note, hasFailed = false } = await answer(run, signal).then(
    (note) => ({ verdict: "Done.", note }),
    (error) => (signal.aborted ? { verdict: STOPPED, note: signal.reason } : { verdict: "Failed.", note: error.message, hasFailed: true }),
  );
  // Closes a stream that an error has left open.
  running.abort();
  running = null;
  $("status").ariaBusy = false;
  showAction();
  if (!run.turn) return say(note, hasFailed);
  showTurn(Object.assign(run.turn, { note, hasFailed }));
  say(sentences(verdict, `${run.meter}`, !save() && "The browser cannot store this answer, so a reload would lose the answer."), hasFailed);
}

// ---- Watching the server

function offerModels(generators) {
  const offered = () => [...$("choices").querySelectorAll("input")], ids = generators.map(({ id }) => id);
  // Rebuild the radio buttons only if the list has changed, since one of them may have the focus.
  if (JSON.stringify(offered().map(({ value }) => value)) !== JSON.stringify(ids)) {
    $("choices").replaceChildren();
    for (const id of ids) {
      const label = add($("choices"), "label");
      Object.assign(add(label, "input"), { type: "radio", name: "model", value: id });
      add(label, "span", id);
    }
  }
  model = generators.find(({ id }) => id === work.model) ?? generators[0] ?? null;
  for (const radio of offered()) radio.checked = radio.value === model.id;
  $("models").hidden = ids.length < 2;
  $("form").hidden = $("settings").hidden = !model;
}

// Offers the Models that generate, and the modes of the chosen Model. Returns the reason why no run can start, or null.
async function listModels() {
  offerModels((await fetchJson("v1/models")).data.filter(({ kind }) => kind === "generator"));
  if (!model) return "No Model here generates text. Call POST /v1/embeddings, /v1/rerank or /classify.";
  const { chat_template } = await fetchJson(`tokenizer_info?${new URLSearchParams({ model: model.id })}`);
  $("modes").hidden = !chat_template;
  $("mode").value = chat_template ? (work.mode ?? "Chat") : "Text";
  render();
  return null;
}

// What /health said when the Models were last listed.
let listed = null;

async function look() {
  const response = await fetch("health", { signal: AbortSignal.timeout(10_000) }).catch(() => null);
  const health = await response?.json().catch(() => null), before = obstacle;
  const trouble = health?.status === "ok" ? null : failure(response, health).message;
  if (trouble) {
    [obstacle, listed] = [trouble, null];
  } else if (listed !== JSON.stringify(health)) {
    listed = JSON.stringify(health);
    obstacle = await listModels().catch((error) => {
      // Only the user can fix a key. Any other failure may be temporary, so the next poll tries again.
      if (!error.needsKey) listed = null;
      return error.message;
    });
    if (obstacle) say(obstacle, true);
  }
  say(trouble ?? `${model?.id ?? health.model} on ${health.device}`, Boolean(trouble) && !NOT_READY[health?.status], $("model"));
  if ($("status").textContent === before) say(obstacle ?? HINT, Boolean(obstacle));
}

// Polls the server after any earlier poll has finished. With `anew`, lists the Models again too.
let looking = Promise.resolve();
function refresh(anew = false) {
  return (looking = looking.then(() => {
    if (anew) listed = null;
    return look();
  }));
}

// ---- Controls

// style.css puts the settings beside the output at the same width.
const WIDE = matchMedia("(min-width: 40rem)");
WIDE.onchange = () => ($("settings").open = WIDE.matches);
// The browser cannot show a validation error while the settings are folded away.
$("settings").addEventListener("invalid", () => ($("settings").open = true), true);

$("form").onsubmit = (event) => {
  event.preventDefault();
  generate();
};
const submit = () => running || $("form").hidden || $("form").requestSubmit();
// Not a submit button, because Enter in a settings field would press it even while it reads Stop.
$("go").onclick = (event) => {
  // The second click of a double click would undo the first.
  if (event.detail > 1) return;
  if (running) running.abort(STOPPED);
  else submit();
};
document.onkeydown = (event) => {
  if (event.isComposing) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.type === "number")) {
    event.preventDefault();
    if (!event.repeat) submit();
  } else if (event.key === "Escape") {
    if (current()) select(null);
    else running?.abort(STOPPED);
  }
};
document.oninput = ({ target }) => {
  if (target.form === $("form")) work.fields[target.id] = target.value;
  showGist();
};
$("choices").onchange = ({ target }) => {
  work.model = target.value;
  refresh(true);
};
$("mode").onchange = () => {
  work.mode = mode();
  isFollowing = true;
  render();
};
$("restart").onclick = () => {
  running?.abort(STOPPED);
  shelve("Chat");
  render();
  if (!running) say(HINT);
};
$("login").onsubmit = async (event) => {
  event.preventDefault();
  await refresh(true);
  if (!obstacle) $("prompt").focus();
  say(obstacle ?? HINT, Boolean(obstacle));
};

// Not `mouseover`, which also fires when text scrolls under a pointer at rest.
$("output").onmousemove = $("output").onclick = ({ target }) => select(target.closest(".token"));
$("output").onmouseleave = $("output").onblur = () => select(null);
$("output").onkeydown = selectByKey;
$("sheet").onscroll = noteScroll;
$("earlier").ontoggle = () => (isFollowing &&= !$("earlier").open);
onscroll = placeTip;
const resizes = new ResizeObserver(follow);
resizes.observe($("sheet"));
resizes.observe($("output"));

// On navigation the browser first closes the page's connections, which would look like a server failure.
onbeforeunload = () => void running?.abort(LEFT);
// A phone may drop a hidden page without another event.
onpagehide = document.onvisibilitychange = save;

function watch() {
  refresh().then(() => setTimeout(watch, obstacle ? 1000 : 3000));
}

WIDE.onchange();
restore();
// The first drawing waits for questions.js, which follows this file in the same script.
queueMicrotask(() => {
  render();
  watch();
});
