// ---- The Questions mode, which asks questions about one text. This file follows script.js in the same script.

const SAMPLE_TEXT = "My parcel is two weeks late and nobody answers my emails. I want my money back.";
const OPTIONS_LABELS = { choice: "Options, one per line", score: "Levels, one per line, lowest first" };

// Each question's fields as typed, and the last answers. Both are part of `work`, so both survive a reload.
work.questions ??= [
  { wording: "What is the message about?", type: "choice", options: "payment\ndelivery\naccount" },
  { wording: "Does the customer ask for a refund?", type: "noul", options: "" },
];
work.decided ??= null;

// A question's heading, and its name in a request, so that the server's errors use the same name.
const titleOf = (at) => `Question ${at + 1}`;
const fieldOf = (at, name) => $("questions").children[at].elements[name];

// ---- Editing the questions

function showQuestion(question, at) {
  const box = $("questions").appendChild($("question").content.firstElementChild.cloneNode(true));
  const optionsLabel = box.elements.options.parentElement, remove = box.querySelector("button");
  const showType = () => {
    optionsLabel.hidden = question.type === "noul";
    optionsLabel.firstElementChild.textContent = OPTIONS_LABELS[question.type] ?? "";
  };
  box.querySelector("legend").textContent = titleOf(at);
  for (const [name, value] of Object.entries(question)) box.elements[name].value = value;
  showType();
  box.oninput = ({ target }) => {
    question[target.name] = target.value;
    showType();
  };
  remove.ariaLabel = `Remove question ${at + 1}`;
  remove.onclick = (event) => {
    // The second click of a double click would remove the question that has moved under the pointer.
    if (event.detail > 1) return;
    work.questions.splice(at, 1);
    showQuestions();
    (at < work.questions.length ? fieldOf(at, "wording") : $("add-question")).focus();
  };
}

function showQuestions() {
  $("questions").replaceChildren();
  work.questions.forEach(showQuestion);
}

// The questions as the API takes them. Throws at the first field that needs the user, and focuses that field.
function checkedQuestions() {
  const refuse = (control, message) => {
    control.focus();
    throw new Error(message);
  };
  if (!work.questions.length) refuse($("add-question"), "Add a question first.");
  return work.questions.map(({ wording, type, options }, at) => {
    const instructions = wording.trim();
    if (!instructions) refuse(fieldOf(at, "wording"), `${titleOf(at)} needs its wording.`);
    if (type === "noul") return { type, instructions };
    // An array, since an object would reorder options such as "2024", and the order is part of the Prompt.
    const criteria = options.split("\n").map((line) => line.trim()).filter(Boolean);
    const repeated = criteria.find((option, place) => criteria.indexOf(option) < place);
    if (criteria.length < 2) refuse(fieldOf(at, "options"), `${titleOf(at)} needs two or more lines to choose from.`);
    if (repeated) refuse(fieldOf(at, "options"), `${titleOf(at)} has ${JSON.stringify(repeated)} twice.`);
    return { type, instructions, criteria };
  });
}

// ---- The answers

// For each type, an answer's `bars` as [option, probability] in the typed order, the `picked` option, and any `remark`.
const READERS = {
  noul: ({ noul }) => ({ bars: [["Yes", noul], ["No", 1 - noul]], picked: noul >= 0.5 ? "Yes" : "No" }),
  choice: ({ choice, probabilities }, options) => ({
    bars: options.map((option) => [option, probabilities[option]]),
    picked: choice,
  }),
  score({ score, probabilities }, levels) {
    const shares = levels.map((_, level) => probabilities[level]);
    return {
      bars: levels.map((name, level) => [name, shares[level]]),
      picked: levels[shares.indexOf(Math.max(...shares))],
      remark: `Score ${score.toFixed(2)}, from 0 (${levels[0]}) to ${levels.length - 1} (${levels.at(-1)}).`,
    };
  },
};

// The answers repeat their questions and text, so an edit after the run cannot make the answers mislead.
function showAnswers() {
  $("answers").replaceChildren();
  $("answers").hidden = !work.decided;
  if (!work.decided) return;
  const { author, opening, answers } = work.decided;
  add($("answers"), "small", `${author}, about “${opening}”`);
  for (const { wording, bars, picked, remark } of answers) {
    add($("answers"), "h2", wording);
    const list = add($("answers"), "ul");
    for (const [option, probability] of bars) {
      const row = add(list, "li", "", option === picked ? "picked" : "");
      add(row, "span", option === picked ? `${option} (chosen)` : option);
      add(row, "span", percent(probability));
      add(add(row, "div", "", "bar"), "div").style.width = `${100 * probability}%`;
    }
    if (remark) add($("answers"), "small", remark);
  }
}

// Asks the questions about `state` and shows the answers. Returns the status, which a screen reader announces.
async function decide(state, signal) {
  const asked = checkedQuestions(), questions = Object.fromEntries(asked.map((question, at) => [titleOf(at), question]));
  const start = performance.now();
  const reply = await fetchJson("v1/systemone", { body: { model: model.id, state, questions }, signal });
  const answers = asked.map(({ type, instructions, criteria }, at) => ({
    wording: instructions,
    ...READERS[type](reply.answers[titleOf(at)], criteria),
  }));
  work.decided = { author: reply.model, opening: state.replace(/^(.{80}).+/su, "$1…"), answers };
  showAnswers();
  $("settings").open = WIDE.matches;
  $("answers").scrollIntoView();
  const cost = `${plural(reply.usage.input_tokens, "Token")} read in ${(performance.now() - start).toFixed(0)} ms.`;
  const lost = !save() && "The browser cannot store these answers, so a reload would lose the answers.";
  return sentences("Done.", cost, `Chosen: ${answers.map(({ picked }) => picked).join("; ")}.`, lost);
}

$("add-question").onclick = () => {
  const at = work.questions.push({ wording: "", type: "noul", options: "" }) - 1;
  showQuestion(work.questions[at], at);
  fieldOf(at, "wording").focus();
};

showQuestions();
showAnswers();
