// Only a page of samples is in the document at a time. Users' text goes in as text, never as markup.
const PAGE = 10;
const { rows, strips, lanes: names } = JSON.parse(document.getElementById("data").textContent);
const [filter, worse, count, list, more] = ["filter", "worse", "count", "samples", "more"].map((id) => document.getElementById(id));
const texts = rows.map((row) => row.slice(0, 3).join(" ").toLowerCase());
const loss = (row) => row.at(-1)[0][1] - row.at(-1)[1][1];
let matches = rows;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addSample([video, query, said, duration, strip, labels, answers]) {
  const lanes = [["label", labels], ...answers.map((answer, index) => [names[index], ...answer])];
  const length = duration || Math.max(1, ...lanes.flatMap(([, spans]) => spans?.flat() ?? []));
  const percent = (time) => Math.min(100, Math.max(0, (100 * time) / length));
  const round = (time) => +time.toFixed(1);
  const sample = add(list, "div", "sample");
  add(add(sample, "div", "", `${query} `), "small", "", duration ? `${video} · ${round(duration)} s` : video);
  if (strip !== null) Object.assign(add(sample, "img", ""), { src: strips[strip], alt: `Frames of ${video}` });
  for (const [name, spans, iou] of lanes) {
    add(sample, "small", "name", name);
    const track = add(sample, "div", "track");
    for (const [start, end] of spans ?? []) {
      const place = { left: `${percent(start)}%`, width: `${percent(end) - percent(start)}%` };
      Object.assign(add(track, "div", `bar ${name}`).style, place);
    }
    const listed = spans?.length > 4 ? `${spans.length} spans` : spans?.map((span) => `${span.map(round).join("–")} s`).join(", ");
    const when = spans ? listed || "does not occur" : "no span";
    add(sample, "small", "", iou === undefined ? when : `${when} · IoU ${iou.toFixed(2)}`);
  }
  add(sample, "small", "said", `“${said}”`);
}

function showMore() {
  matches.slice(list.children.length, list.children.length + PAGE).forEach(addSample);
  count.textContent = `${list.children.length} of ${matches.length.toLocaleString("en")}`;
  more.hidden = list.children.length === matches.length;
}

function choose() {
  const words = filter.value.toLowerCase().split(/\s+/);
  matches = rows.filter((_, index) => words.every((word) => texts[index].includes(word)));
  if (worse?.checked) matches = matches.filter((row) => loss(row) > 0.01).sort((a, b) => loss(b) - loss(a));
  list.replaceChildren();
  showMore();
}

filter.addEventListener("input", choose);
worse?.addEventListener("change", choose);
more.addEventListener("click", showMore);
showMore();
