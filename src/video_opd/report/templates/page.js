// The examples at the top, and the list of all samples, from the data that failures.py writes.
//
// There may be tens of thousands of samples, so they enter the document a page at a time.
// The user's text goes in as text, and never as markup.

const PAGE_SIZE = 10;
const MIN_IOU_CHANGE = 0.01; // a smaller one counts as none; changes.py has the same number
const MAX_SPANS_LISTED = 4;

const data = JSON.parse(document.getElementById("data").textContent);
const filterInput = document.getElementById("filter");
const worseCheckbox = document.getElementById("worse"); // null unless there is a "before" lane
const countLabel = document.getElementById("count");
const exampleList = document.getElementById("example-list"); // null if there is no example
const sampleList = document.getElementById("samples");
const moreButton = document.getElementById("more");

// Give names to the fields of a `SampleRow`. A lane is one line of a sample's timeline.
function parseRow([video, query, answer, duration, stripIndex, label, laneAnswers, notes]) {
  const lanes = [{ name: "label", spans: label }];
  for (const [index, [spans, iou]] of laneAnswers.entries()) {
    lanes.push({ name: data.lanes[index], spans, iou });
  }

  const searchText = [video, query, answer, ...notes].join(" ").toLowerCase();
  return { video, query, answer, duration, stripIndex, lanes, notes, searchText };
}

// Return how much IoU a sample lost in training.
function lostIou(sample) {
  const before = sample.lanes.find((lane) => lane.name === "before");
  const after = sample.lanes.find((lane) => lane.name === "student");
  return before.iou - after.iou;
}

// Return the seconds that the width of a sample's timeline stands for.
function timelineSeconds(sample) {
  if (sample.duration) {
    return sample.duration;
  }

  // The video's duration is not known, so the timeline ends with the last span.
  const times = sample.lanes.flatMap((lane) => lane.spans ?? []).flat();
  return Math.max(1, ...times);
}

function percentOf(time, seconds) {
  return Math.min(100, Math.max(0, (100 * time) / seconds));
}

function roundTime(seconds) {
  return Number(seconds.toFixed(1));
}

function describeSpans(spans) {
  if (spans === null) {
    return "no span";
  }
  if (spans.length === 0) {
    return "does not occur";
  }
  if (spans.length > MAX_SPANS_LISTED) {
    return `${spans.length} spans`;
  }
  return spans.map(([start, end]) => `${roundTime(start)}–${roundTime(end)} s`).join(", ");
}

function addElement(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  return parent.appendChild(element);
}

// Add a lane's three cells to a sample's grid: its name, its bars, and its spans in words.
function addLane(grid, lane, seconds) {
  addElement(grid, "small", "name", lane.name);

  const track = addElement(grid, "div", "track");
  for (const [start, end] of lane.spans ?? []) {
    const left = percentOf(start, seconds);
    const right = percentOf(end, seconds);
    const bar = addElement(track, "div", `bar ${lane.name}`);
    bar.style.left = `${left}%`;
    bar.style.width = `${right - left}%`;
  }

  // The label's lane has no IoU.
  let description = describeSpans(lane.spans);
  if (lane.iou !== undefined) {
    description += ` · IoU ${lane.iou.toFixed(2)}`;
  }
  addElement(grid, "small", "", description);
}

// Add a sample's query, its film strip and its lanes to an empty grid.
function drawSample(grid, sample) {
  let videoNote = sample.video;
  if (sample.duration) {
    videoNote += ` · ${roundTime(sample.duration)} s`;
  }
  for (const note of sample.notes) {
    videoNote += ` · ${note}`;
  }
  const heading = addElement(grid, "div", "", `${sample.query} `);
  addElement(heading, "small", "", videoNote);

  if (sample.stripIndex !== null) {
    const strip = addElement(grid, "img", "");
    strip.src = data.strips[sample.stripIndex];
    strip.alt = `Frames of ${sample.video}`;
  }

  const seconds = timelineSeconds(sample);
  for (const lane of sample.lanes) {
    addLane(grid, lane, seconds);
  }
}

function addSample(sample) {
  const grid = addElement(sampleList, "div", "sample");
  drawSample(grid, sample);
  addElement(grid, "small", "answer", `“${sample.answer}”`);
}

function addExample([title, row]) {
  const grid = addElement(exampleList, "div", "example");
  drawSample(grid, parseRow(row));

  const heading = grid.firstChild;
  heading.prepend(addElement(heading, "strong", "", `${title}: `));
}

const allSamples = data.rows.map(parseRow);
let matches = allSamples;

function showNextPage() {
  const firstHidden = sampleList.children.length;
  for (const sample of matches.slice(firstHidden, firstHidden + PAGE_SIZE)) {
    addSample(sample);
  }

  const shownCount = sampleList.children.length;
  countLabel.textContent = `${shownCount} of ${matches.length.toLocaleString("en")}`;
  moreButton.hidden = shownCount === matches.length;
}

function applyFilters() {
  // A sample matches if it has every word, in any order.
  const words = filterInput.value.toLowerCase().split(/\s+/);
  matches = allSamples.filter((sample) => words.every((word) => sample.searchText.includes(word)));

  if (worseCheckbox?.checked) {
    matches = matches.filter((sample) => lostIou(sample) > MIN_IOU_CHANGE);
    matches.sort((first, second) => lostIou(second) - lostIou(first));
  }

  sampleList.replaceChildren();
  showNextPage();
}

filterInput.addEventListener("input", applyFilters);
worseCheckbox?.addEventListener("change", applyFilters);
moreButton.addEventListener("click", showNextPage);
data.examples.forEach(addExample);
showNextPage();
