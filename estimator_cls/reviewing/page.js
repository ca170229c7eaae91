// A photo's answer is [label, source, group, checked], as the server has it.
const [LABEL, SOURCE, GROUP, CHECKED] = [0, 1, 2, 3];
const DOUBTS = ["suspect", "mistake", "conflict", "outlier", "shots"];
const [RETRY_MS, MOST_UNDONE, NUMBERED_CLASSES] = [1000, 200, 9];
const percent = (share) => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// A later review of another table may have this address, and must not get these answers.
const review = document.body.dataset.review;
// What must outlast a reload: the answers that are not saved yet, and those that can be undone.
const kept = { unsaved: [], done: [], ...JSON.parse(sessionStorage[review] ?? "{}") };
let state = { classes: [] };
let queue = kept.queue;
let questions = [];
let skipped = [];
let asked = 0;
let saving = Promise.resolve();

const remember = () => (sessionStorage[review] = JSON.stringify({ ...kept, queue }));
const pause = () => new Promise((resolve) => setTimeout(resolve, RETRY_MS));

// Tries until the server answers. It throws only if the server refuses.
async function post(route, body, onFailure) {
  for (;;) {
    const options = { method: "POST", headers: { "Content-Type": "application/json", Review: review }, body: JSON.stringify(body) };
    const reply = await fetch(route, options).catch(() => null);
    const content = await reply?.json().catch(() => null);
    if (content && reply.ok) return content;
    if (content && reply.status < 500) throw new Error(content.error);
    onFailure(content?.error ?? "The review has stopped. Run its command again, and keep this page open.");
    await pause();
  }
}

function save() {
  remember();
  show(byId("saved"), kept.unsaved.length ? "Saving…" : "");
  saving = saving.then(async () => {
    let hasFailed = false;
    while (kept.unsaved.length) {
      try {
        const { outdated } = await post("answers", kept.unsaved[0], (reason) => {
          hasFailed = true;
          show(byId("saved"), `${counted(kept.unsaved.length, "answer")} not saved yet`);
          show(byId("problem"), reason);
        });
        if (hasFailed) show(byId("problem"), "");
        if (outdated.length) throw new Error(`${counted(outdated.length, "photo")} had been changed elsewhere, which stands.`);
        if (kept.unsaved.length === 1) show(byId("saved"), "✓ Saved");
      } catch (error) {
        show(byId("saved"), "Not saved");
        show(byId("problem"), `Not saved: ${error.message}`);
      }
      kept.unsaved.shift();
      remember();
    }
  });
}

async function askForMore() {
  const turn = ++asked;
  questions = [];
  draw();
  await saving;
  const asking = { queue: queue ?? "label", skipped, label: byId("browsed").value };
  let hasFailed = false;
  try {
    const reply = await post("questions", asking, (reason) => (hasFailed = show(byId("problem"), reason)));
    if (turn !== asked) return;
    if (hasFailed || reply.failure) show(byId("problem"), reply.failure);
    [state, questions] = [reply, reply.questions];
  } catch (error) {
    show(byId("problem"), error.message);
    return;
  }
  if (!queue) return openQueue(state.answered < state.photos ? "label" : "check");
  drawState();
  draw(true);
  if (!questions.length && state.ready < state.photos && !state.failure) {
    await pause();
    if (turn === asked) askForMore();
  }
}

function openQueue(name) {
  [queue, skipped] = [name, []];
  remember();
  askForMore();
}

function goOn() {
  questions.length ? draw() : askForMore();
}

const boxes = () => [...byId("photos").querySelectorAll("input")];
const selected = () => questions[0]?.photos.filter((_, at) => boxes()[at].checked) ?? [];

// Sends some changes, and has the questions that are still to come know of them.
function commit(changes) {
  const answers = new Map(changes.map(({ id, now }) => [id, now]));
  for (const photo of questions.flatMap(({ photos }) => photos)) photo.answer = answers.get(photo.id) ?? photo.answer;
  for (const { was, now } of changes) {
    state.answered += Boolean(now[SOURCE]) - Boolean(was[SOURCE]);
    if (now[LABEL] && !state.classes.some(([name]) => name === now[LABEL])) state.classes.push([now[LABEL], 0]);
    for (const entry of state.classes) entry[1] += (entry[0] === now[LABEL]) - (entry[0] === was[LABEL]);
  }
  state.classes = state.classes.filter(([, size]) => size > 0);
  kept.unsaved.push(changes);
  save();
  drawState();
}

// Gives the selected photos new values, by their places in an answer, and goes on.
function answer(values) {
  const [question, chosen] = [questions[0], selected()];
  if (!chosen.length) return;
  const isDoubt = DOUBTS.includes(question.kind);
  const changes = (isDoubt ? question.photos : chosen).map((photo) => {
    const now = Object.assign([...photo.answer], chosen.includes(photo) && values, isDoubt && { [CHECKED]: true });
    return { id: photo.id, was: photo.answer, now };
  });
  kept.done = [...kept.done.slice(-MOST_UNDONE), { queue, question: structuredClone(question), changes }];
  show(byId("problem"), "");
  commit(changes);
  if (question.kind === "browse" || !(isDoubt || LABEL in values)) return draw();
  questions.shift();
  if (question.kind === "grid") {
    const rest = question.photos.filter((photo) => !chosen.includes(photo));
    questions.unshift(...rest.map((photo) => ({ kind: "rejected", photos: [photo], selected: 1, likely: [] })));
  }
  if (isDoubt) state.waiting -= 1;
  // One answer may settle another question's photo.
  questions = questions.filter(({ kind, photos }) => DOUBTS.includes(kind) ? !photos.every((photo) => photo.answer[CHECKED]) : !photos[0].answer[SOURCE]);
  for (const other of questions) if (other.kind === "cluster") other.photos = other.photos.filter((photo) => !photo.answer[SOURCE]);
  goOn();
}

const label = (name, source = "person") => answer({ [LABEL]: name, [SOURCE]: source });
const groupsOf = (photos) => [...new Set(photos.map((photo) => photo.answer[GROUP]).filter(Boolean))];

function undo() {
  const last = kept.done.pop();
  if (!last) return;
  asked += 1;
  const ids = last.question.photos.map(({ id }) => id);
  questions = last.queue === queue ? questions.filter(({ photos }) => !ids.includes(photos[0].id)) : [];
  skipped = skipped.filter((id) => !ids.includes(id));
  queue = last.queue;
  if (last.changes.length) commit(last.changes.map(({ id, was, now }) => ({ id, was: now, now: was })));
  if (DOUBTS.includes(last.question.kind)) state.waiting += 1;
  questions.unshift(last.question);
  remember();
  draw();
}

function skip() {
  const question = questions.shift();
  if (!question) return;
  skipped.push(...question.photos.slice(0, question.kind === "cluster" ? 1 : undefined).map(({ id }) => id));
  kept.done.push({ queue, question, changes: [] });
  if (DOUBTS.includes(question.kind)) state.waiting -= 1;
  goOn();
}

function wordsFor({ kind, photos, likely }) {
  const [given, [said, probability] = []] = [photos[0].answer[LABEL], likely[0]];
  return {
    cluster: ["What is this?", "Name the large photo's class. Tick the look-alikes that are of the same class."],
    doubtful: ["What is this?", "The model has the most to learn from this photo."],
    random: ["What is this?", "This one was drawn at random to measure the accuracy, so it has no suggestion."],
    rejected: ["What is this?", "You took it out of the grid."],
    grid: [`Are these all “${said}”?`, "Untick those that are not, and accept the rest."],
    suspect: [`Is this really “${given}”?`, `Going by the other photos, it looks like “${said}”. Hard photos are doubted too.`],
    mistake: [`Is this really “${given}”?`, `The trained model said “${said}”, ${percent(probability)} sure. It may well be wrong itself.`],
    conflict: ["One picture has different labels", "Choose the right class for all of its copies."],
    outlier: ["Does this photo belong here?", "It is unlike all the others."],
    shots: ["Do these show one object?", "Shots of one object must not be both trained on and scored. Untick any that show another."],
    browse: [byId("browsed").selectedOptions[0]?.textContent ?? "", "Tick some photos to relabel them, leave them out, or mark them as one object."],
  }[kind];
}

function wordsForNoQuestion() {
  if (state.ready < state.photos) return ["Looking at more photos…", "This goes on by itself."];
  const again = skipped.length ? "Choose the task again to see those that you passed over." : "";
  return {
    label: [again ? "No other photo is open" : "Every photo has an answer", again || "Check has the labels that deserve a second look."],
    accept: ["No confident suggestion is open", again || "Label some more photos, and come back."],
    check: ["No label is in doubt", again],
    browse: ["No more photos have that label", again],
  }[queue];
}

function tile(photo, size) {
  const node = byId("photo").content.firstElementChild.cloneNode(true);
  const [name, source, group] = photo.answer;
  Object.assign(node.querySelector("img"), { src: `${size}/${photo.id}`, alt: photo.name });
  node.title = photo.name;
  node.querySelector("b").textContent = `${name || (source ? "Left out" : "")}${group ? " ⧉" : ""}`;
  node.querySelector(".quiet").textContent = photo.name;
  return node;
}

function drawPhotos(question) {
  const isLed = question.kind === "cluster" && question.photos.length > 1;
  const isFew = !isLed && question.photos.length <= 3 && question.kind !== "browse";
  const tiles = question.photos.map((photo, at) => {
    const node = tile(photo, isFew || (isLed && !at) ? "large" : "small");
    const isAlone = question.photos.length === 1 && question.selected > 0;
    Object.assign(node.querySelector("input"), { checked: at < question.selected, hidden: isAlone, disabled: isAlone });
    return node;
  });
  if (state.hasHeatMaps && ["suspect", "mistake"].includes(question.kind)) {
    const heat = tile({ ...question.photos[0], answer: [], name: "Where the trained model looked" }, "heat");
    heat.querySelector("input").remove();
    heat.querySelector("img").onerror = () => heat.remove();
    tiles.push(heat);
  }
  byId("photos").className = isLed ? "led" : isFew ? "few" : "";
  byId("photos").replaceChildren(...tiles);
  const next = questions[1]?.photos[0];
  if (next) new Image().src = `large/${next.id}`;
}

// A digit stands for a class only while no class's name could begin with it.
const hasNumberKeys = () => !state.classes.some(([name]) => /^\d/.test(name));

function drawClasses() {
  const typed = byId("search").value.trim();
  const likely = new Map(questions[0]?.likely);
  const sought = typed.toLowerCase();
  const place = (name) => (name.toLowerCase() === sought ? -2 : name.toLowerCase().startsWith(sought) ? -1 : 0);
  const names = state.classes.map(([name]) => name).filter((name) => name.toLowerCase().includes(sought));
  // A few classes keep their keys. Of many, the likeliest come first.
  const rank = (name) => (state.classes.length > NUMBERED_CLASSES ? (likely.get(name) ?? 0) : 0);
  names.sort((a, b) => place(a) - place(b) || rank(b) - rank(a) || a.localeCompare(b, "en", { numeric: true }));
  const isNew = typed && !names.some((name) => place(name) === -2);
  const buttons = [...names, ...(isNew ? [typed] : [])].map((name, at) => {
    const button = Object.assign(element("button"), { type: "button", title: name, disabled: !selected().length });
    button.append(element("span", at < names.length ? name : `New class “${name}”`));
    if (likely.has(name) && questions[0].kind !== "grid") button.append(element("span", percent(likely.get(name)), "quiet"));
    const key = typed ? (at === 0 ? "Enter" : at === names.length && "⇧ Enter") : hasNumberKeys() && at < NUMBERED_CLASSES && at + 1;
    if (key) button.append(element("kbd", key));
    button.classList.toggle("first", Boolean(typed) && at === 0);
    button.onclick = () => label(name);
    return button;
  });
  byId("classes").replaceChildren(...buttons);
}

function drawButtons() {
  const [question, chosen] = [questions[0], selected()];
  const said = question?.likely[0]?.[0];
  const isDoubt = DOUBTS.includes(question?.kind);
  const word = (id, text) => {
    byId(id).firstElementChild.textContent = text || "";
    byId(id).hidden = !text;
  };
  const accepting = question?.kind === "grid" ? `Accept ${chosen.length} as` : isDoubt ? "Change to" : "Accept";
  word("accept", question?.kind === "shots" ? "Yes, one object" : said && `${accepting} “${said}”`);
  word("keep", isDoubt && (question.photos.length > 1 ? "Leave them as they are" : `Keep “${question.photos[0].answer[LABEL]}”`));
  word("skip", queue === "browse" ? "Next" : "Skip");
  byId("group").hidden = byId("all").hidden = !(question?.photos.length > 1);
  byId("group").disabled = chosen.length < 2 || groupsOf(chosen).length > 1;
  byId("accept").disabled = question?.kind === "shots" ? byId("group").disabled : !chosen.length;
  byId("keep").disabled = byId("out").disabled = !chosen.length;
  byId("skip").disabled = !question;
  byId("undo").disabled = !kept.done.length;
  drawClasses();
}

function draw(isSettled = false) {
  const [question] = questions;
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.dataset.queue === queue ? "page" : null;
  byId("browsed").hidden = queue !== "browse";
  if (question || isSettled) {
    const [title, advice] = question ? wordsFor(question) : wordsForNoQuestion();
    byId("title").textContent = title;
    byId("advice").textContent = advice + (DOUBTS.includes(question?.kind) ? ` ${state.waiting} to go.` : "");
    question ? drawPhotos(question) : byId("photos").replaceChildren();
  }
  byId("photos").classList.toggle("waiting", !question);
  byId("stage").ariaBusy = !(question || isSettled);
  byId("search").value = "";
  byId("search").blur();
  drawButtons();
}

function drawState() {
  const { answered, photos, ready, accuracy, table } = state;
  byId("count").textContent = answered.toLocaleString("en");
  byId("of").textContent = `of ${counted(photos, "photo")} answered, in ${state.classes.length} ${state.classes.length === 1 ? "class" : "classes"}`;
  Object.assign(byId("bar"), { max: photos, value: answered });
  show(byId("ready"), ready < photos ? `The model has looked at ${ready.toLocaleString("en")} so far.` : "");
  byId("accuracy").textContent = accuracy ? `${percent(accuracy.value)} right` : "No accuracy yet";
  byId("interval").textContent = accuracy
    ? `(${accuracy.interval.map(percent).join(" to ")}) on ${counted(accuracy.photos, "held-out photo")}`
    : "";
  const trend = { true: "More labels still help.", false: "More labels help little now.", null: "It is too early to say whether more help." };
  byId("trend").textContent = accuracy
    ? `With half the labels it was ${percent(accuracy.with_half)}. ${trend[accuracy.is_rising]}`
    : "Every fifth photo is drawn at random to measure it.";
  const quoted = /^[\w./-]+$/.test(table) ? table : `'${table.replaceAll("'", "'\\''")}'`;
  byId("command").textContent = `estimator-cls train --data ${quoted}`;
  const browsed = byId("browsed").options.length ? byId("browsed").value : null;
  const options = state.classes.map(([name, size]) => new Option(`${name} (${size})`, name, false, name === browsed));
  byId("browsed").replaceChildren(...options, new Option("Left out", "", false, browsed === "" && queue === "browse"));
}

function selectAll() {
  const wanted = !boxes().every((box) => box.checked);
  for (const box of boxes()) box.checked = wanted;
  drawButtons();
}

const group = () => answer({ [GROUP]: groupsOf(selected())[0] ?? `shots-${selected()[0].id}` });
const accept = () => (questions[0].kind === "shots" ? group() : label(questions[0].likely[0][0], "suggestion"));
const actions = { accept, group, undo, skip, all: selectAll, keep: () => answer({}), out: () => label("") };
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
for (const button of document.querySelectorAll("nav button")) button.onclick = () => openQueue(button.dataset.queue);
byId("browsed").onchange = () => openQueue("browse");
byId("photos").onchange = drawButtons;
byId("search").oninput = drawClasses;
// A button that kept the focus after a click would take the next Enter.
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

addEventListener("keydown", (event) => {
  const { key, target } = event;
  const [isTyping, classes] = [target === byId("search"), byId("classes").children];
  const hasControl = event.ctrlKey || event.metaKey;
  if (event.isComposing || event.altKey || target === byId("browsed") || (key === "Enter" && target.tagName === "BUTTON")) return;
  let pressed;
  if (isTyping && target.value) {
    if (key === "Escape") draw(true);
    if (key === "Enter" && target.value.trim()) pressed = classes[event.shiftKey ? classes.length - 1 : 0];
  } else if (hasControl) {
    pressed = byId({ z: "undo", a: "all" }[key]);
  } else {
    const id = { Enter: "accept", "=": "keep", "+": "group", ArrowLeft: "undo", ArrowRight: "skip", Delete: "out" }[key];
    pressed = id ? byId(id) : !isTyping && hasNumberKeys() && /^[1-9]$/.test(key) && classes[key - 1];
    if (!pressed && key.length === 1 && key !== " ") byId("search").focus();
  }
  if (!pressed) return;
  event.preventDefault();
  // A key that is held down must not answer photos that nobody has seen.
  if (!pressed.hidden && !event.repeat) pressed.click();
});
addEventListener("beforeunload", (event) => kept.unsaved.length && event.preventDefault());

save();
askForMore();
