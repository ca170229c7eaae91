const BARS = 5;
// The server takes 100 MiB, and base64 makes a file a third larger.
const MOST_BYTES = 74 * 2 ** 20;
const PATIENCE_SECONDS = 45;
const models = JSON.parse(byId("models").textContent);
let queue = Promise.resolve();

// A failure that another try would meet again.
class Refusal extends Error {}

async function call(route, body) {
  const signal = AbortSignal.timeout(1000 * PATIENCE_SECONDS);
  let reply, text;
  try {
    reply = await fetch(route, { signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
    text = await reply.text();
  } catch {
    const fact = signal.aborted ? `has not answered in ${PATIENCE_SECONDS} seconds` : "does not answer";
    throw new Error(`The server ${fact}. Check that it is still running, and try again.`);
  }
  if (reply.ok) return JSON.parse(text);
  const cause = text.startsWith("{") ? JSON.parse(text).error : "";
  if (reply.status === 400) {
    throw new Refusal(`The model cannot read this file. Open it, and save it again as JPEG or PNG. (${cause})`);
  }
  const meaning = {
    404: "The model is not loaded just now. Try again in a moment.",
    503: "The server is busy. Try again in a moment.",
    504: "The server took too long. Try again, or send a smaller photo.",
  }[reply.status];
  throw new Error(meaning ?? `The server has failed. ${cause}`);
}

// Asked before each photo, since a new version may go live at any time.
async function describe(name) {
  const { version, classes, framing, good, captures } = await call(`page?model=${encodeURIComponent(name)}`);
  if (!classes.length) throw new Refusal(`${name} is not an image classifier, so this page cannot try it.`);
  const kept = captures ? "It keeps some of them, to check and improve the model." : "It does not store them.";
  show(byId("privacy"), `They go to this server only. ${kept}`);
  const base = `v1/models/${encodeURIComponent(name)}`;
  const route = `${base}/versions/${version}`;
  const signatures = (await call(`${route}/metadata`)).metadata.signature_def.signature_def;
  // By type, because a config may have renamed them.
  const outputs = Object.entries(signatures.serving_default.outputs);
  const others = outputs.filter(([key]) => key !== "unknown" && key !== "novelty");
  const ofType = (type) => {
    const names = others.filter(([, output]) => output.dtype === type).map(([key]) => key);
    return names.find((key) => key !== "peak") ?? names[0];
  };
  const keys = { scores: ofType("DT_FLOAT"), id: ofType("DT_INT64"), said: ofType("DT_BOOL") };
  const hasMaps = ["heat_map", "class_maps"].some((key) => signatures.inspect?.outputs[key]);
  const listed = classes.slice(0, 8).join(", ") + (classes.length > 8 ? ", …" : "");
  show(byId("about"), `${name}, version ${version}. ${classes.length} classes: ${listed}`);
  return { name, framing, good, version, base, route, keys, classes, hasMaps };
}

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.slice(reader.result.indexOf(",") + 1));
    reader.onerror = () => reject(new Refusal("This cannot be read. If it is a folder, pick its photos."));
    reader.readAsDataURL(file);
  });
}

function drawBars(card, classes, scores, decided) {
  const order = scores.map((_, at) => at).sort((a, b) => scores[b] - scores[a]);
  for (const at of order.filter((at, rank) => rank < BARS || decided.includes(at))) {
    const [row, track, fill] = ["li", "div", "div"].map((tag) => element(tag));
    row.classList.toggle("decided", decided.includes(at));
    track.className = "track";
    fill.style.width = `${100 * scores[at]}%`;
    track.append(fill);
    row.append(element("span", classes[at]), element("span", `${(100 * scores[at]).toFixed(1)}%`), track);
    card.querySelector(".bars").append(row);
  }
}

function drawHeat(card, grid, framing) {
  const [image, canvas, toggle] = ["img", "canvas", ".heat"].map((css) => card.querySelector(css));
  const values = grid.flat();
  // The weakest quarter stays clear, even if all of the photo speaks for its class.
  const floor = [...values].sort((a, b) => a - b)[values.length >> 2];
  const range = Math.max(...values) - floor || 1;
  const colours = values.flatMap((value) => {
    const strength = Math.max(value - floor, 0) / range;
    return [255, 40 + 200 * strength ** 2, 40, 190 * strength];
  });
  Object.assign(canvas, { width: grid[0].length, height: grid.length, hidden: false });
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(colours), canvas.width), 0, 0);

  // The share of each side that the model has seen. With padding it is more than all.
  const { width = 1, height = 1, resize_mode = "stretch", crop_fraction = 1 } = framing ?? {};
  const scales = [width / image.naturalWidth, height / image.naturalHeight];
  const fitted = { crop: Math.max(...scales), pad: Math.min(...scales) }[resize_mode];
  const [across, down] = scales.map((scale) => (100 * crop_fraction * scale) / (fitted ?? scale));
  const box = { width: across, height: down, left: 50 - across / 2, top: 50 - down / 2 };
  for (const [side, percent] of Object.entries(box)) canvas.style[side] = `${percent}%`;
  toggle.hidden = false;
  toggle.onchange = (event) => (canvas.hidden = !event.target.checked);
}

function drawPeak(card, [x, y]) {
  const [image, ring] = ["img", ".ring"].map((css) => card.querySelector(css));
  ring.style.left = `${(100 * x) / image.naturalWidth}%`;
  ring.style.top = `${(100 * y) / image.naturalHeight}%`;
  ring.hidden = false;
}

function writeCode(card, model, name) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const server = new URL(".", location).href.slice(0, -1);
  card.querySelector(".curl").textContent =
    `printf '{"instances": [{"b64": "%s"}]}' "$(base64 < ${quoted(name)} | tr -d '\\n')" |\n` +
    `  curl -sS --data-binary @- ${quoted(`${server}/${model.base}:predict`)}`;
  card.querySelector(".python").textContent =
    "from estimator_cls.serving import Client\n\n" +
    `client = Client(${JSON.stringify(server)}, ${JSON.stringify(model.name)})\n` +
    `print(client.predict(${JSON.stringify(name)}))`;
  for (const button of card.querySelectorAll(".copy")) {
    button.onclick = async () => {
      const code = button.parentElement.nextElementSibling;
      getSelection().selectAllChildren(code);
      // Over plain HTTP to another host, a page has no clipboard of its own.
      await (navigator.clipboard?.writeText(code.textContent) ?? document.execCommand("copy"));
      button.textContent = "Copied";
    };
  }
  card.querySelector("details").hidden = false;
}

async function answer(card, file, chosen) {
  if (file.size > MOST_BYTES) throw new Refusal("This file is over 74 MiB, which is more than the server takes.");
  const [model, b64] = await Promise.all([describe(chosen), base64Of(file)]);
  if (/^....ftyp(hei|hev|mif|msf|avi)/s.test(atob(b64.slice(0, 16)))) {
    throw new Refusal(
      "The model cannot read HEIC or AVIF photos. Save this one as JPEG. On an iPhone, choose Settings, " +
        "Camera, Formats, Most Compatible. The Python client converts them by itself.",
    );
  }
  const instances = [{ b64 }];
  const started = performance.now();
  const [row] = (await call(`${model.route}:predict`, { instances })).predictions;
  const latency = performance.now() - started;
  const [scores, said] = [row[model.keys.scores], row[model.keys.said]];
  const decided = said ? said.flatMap((yes, at) => (yes ? [at] : [])) : [row[model.keys.id]];
  const named = decided.map((at) => model.classes[at]).join(", ") || "None of the classes";
  show(card.querySelector("h2"), row.unknown ? "Unknown" : named);
  card.querySelector(".unknown").hidden = !row.unknown;
  drawBars(card, model.classes, scores, row.unknown ? [] : decided);
  const facts = [`${latency.toFixed(0)} ms`, `version ${model.version}`];
  if ("novelty" in row) facts.push(`novelty ${row.novelty.toFixed(2)}`);
  const peak = model.keys.scores !== "peak" && row.peak;
  if (peak) facts.push(`peak ${peak.map(Math.round).join(",")}`);
  show(card.querySelector(".facts"), facts.map((fact) => fact.replace(" ", "\u00a0")).join(" · "));
  writeCode(card, model, file.name);
  if (!(await card.querySelector("img").decode().then(() => true, () => false))) return;
  // An inspector's map is always of defects, which a good part has none of.
  if (model.good === model.classes[decided[0]]) return;
  if (peak) drawPeak(card, peak);
  if (model.hasMaps) {
    const { predictions } = await call(`${model.route}:predict`, { signature_name: "inspect", instances });
    const top = said ? scores.indexOf(Math.max(...scores)) : decided[0];
    const { heat_map, class_maps } = predictions[0];
    drawHeat(card, heat_map ?? class_maps.map((cells) => cells.map((cell) => cell[top])), model.framing);
  }
}

function count() {
  const [all, waiting, failed] = [".card", ".card.waiting", ".card.failed"].map(
    (css) => document.querySelectorAll(css).length,
  );
  byId("toolbar").hidden = !all;
  byId("status").textContent = `${all - waiting - failed} of ${all} answered${failed ? `, ${failed} failed` : ""}`;
}

// One at a time, so that each latency is one photo's own.
function enqueue(card, file, chosen) {
  const retry = card.querySelector(".retry");
  retry.onclick = () => {
    card.className = "card waiting";
    retry.hidden = true;
    show(card.querySelector("h2"), "Waiting…");
    show(card.querySelector(".error"), "");
    card.querySelector(".bars").replaceChildren();
    enqueue(card, file, chosen);
    count();
  };
  queue = queue.then(async () => {
    try {
      if (card.isConnected) await answer(card, file, chosen);
    } catch (error) {
      card.classList.add("failed");
      if (!card.querySelector(".bars li")) show(card.querySelector("h2"), "No answer");
      show(card.querySelector(".error"), error.message);
      retry.hidden = error instanceof Refusal;
    }
    card.classList.remove("waiting");
    count();
  });
}

function add(files) {
  const chosen = models[byId("model").selectedIndex];
  const cards = [...files].map((file) => {
    const card = byId("card").content.firstElementChild.cloneNode(true);
    const image = card.querySelector("img");
    image.onerror = () => (card.querySelector(".picture").hidden = true);
    Object.assign(image, { alt: file.name, src: URL.createObjectURL(file) });
    card.querySelector(".name").textContent = file.name;
    enqueue(card, file, chosen);
    return card;
  });
  byId("cards").prepend(...cards);
  count();
}

function greet() {
  show(byId("problem"), "");
  describe(models[byId("model").selectedIndex]).catch((error) => {
    show(byId("about"), "");
    show(byId("problem"), error.message);
  });
}

for (const [button, input] of [["pick", "files"], ["shoot", "camera"]].map((ids) => ids.map(byId))) {
  button.onclick = () => input.click();
  input.onchange = () => {
    add(input.files);
    input.value = "";
  };
}
byId("clear").onclick = () => {
  for (const image of document.querySelectorAll(".card img")) URL.revokeObjectURL(image.src);
  byId("cards").replaceChildren();
  count();
  byId("pick").focus();
};
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") add(event.dataTransfer.files);
  });
}
addEventListener("paste", (event) => add(event.clipboardData.files));
byId("model").append(...models.map((name) => element("option", name)));
byId("model").onchange = greet;
byId("chooser").hidden = models.length < 2;
greet();
