// Puts the page's parts together.

import { connectControls } from "./controls.js";
import { Decisions } from "./decisions.js";
import { Deck } from "./deck.js";
import { byId, tell } from "./dom.js";
import { Editor } from "./editor.js";
import { Entry } from "./entry.js";
import { drawFrame } from "./frame.js";
import { CardList } from "./list.js";
import { ServerStatus } from "./status.js";

const SHORT_SKIP_SECONDS = 1;
const LONG_SKIP_SECONDS = 10;

const deck = new Deck();
const list = new CardList((entry) => deck.select(entry));
const editor = new Editor(() => deck.changed());
const status = new ServerStatus(connect);
const decisions = new Decisions(deck, (counts) => status.showCounts(counts));
const { player } = editor;

let hasStarted = false;

// Later commands wait for a promise that is returned. A search can take long, so `void` hides it.
const pageCommands = {
  "focus-search": focusSearch,
  help: () => byId("keys").showModal(),
  copy: copyTrainCommand,
  undo: () => decisions.undo(),
  "view-search": () => void deck.search(deck.query),
  "view-pending": () => deck.browse("pending"),
  "view-all": () => deck.browse("all"),
  "previous-page": () => deck.previousPage(),
  "next-page": () => void deck.nextPage(),
};

// These need a current entry.
const entryCommands = {
  next: () => deck.step(1),
  previous: () => deck.step(-1),
  accept: () => decisions.accept(),
  reject: () => decisions.reject(),
  discard: () => decisions.discard(),
  "take-back": () => decisions.takeBack(),
  add: addSpan,
  "start-earlier": (event) => editor.nudge("start", -1, event),
  "start-later": (event) => editor.nudge("start", 1, event),
  "start-here": () => editor.putEdgeHere("start"),
  "end-earlier": (event) => editor.nudge("end", -1, event),
  "end-later": (event) => editor.nudge("end", 1, event),
  "end-here": () => editor.putEdgeHere("end"),
  play: () => player.setPlaying(!player.isPlaying),
  video: () => player.setPlaying(!player.isPlaying),
  replay: () => player.replay(),
  retry: () => editor.retry(),
  "skip-back": (event) => skip(-1, event),
  "skip-forward": (event) => skip(1, event),
};

function commandOf(name) {
  if (name in entryCommands && deck.current) {
    return entryCommands[name];
  }
  return pageCommands[name];
}

function focusSearch() {
  byId("query").focus();
  byId("query").select();
}

function skip(direction, event) {
  const seconds = event.shiftKey ? LONG_SKIP_SECONDS : SHORT_SKIP_SECONDS;
  player.seek(player.time + direction * seconds);
}

function addSpan() {
  if (deck.current.record.video) {
    deck.insert(Entry.added(deck.current, editor.spanAtPlayhead()));
  }
}

async function copyTrainCommand() {
  // A browser offers no clipboard to a page from another machine, and may refuse it to any.
  try {
    await navigator.clipboard.writeText(status.latest.train_command);
    tell("The command is copied.");
  } catch {
    getSelection().selectAllChildren(byId("train-command"));
    tell("The command is selected. Copy it with Ctrl+C.");
  }
}

function search(query) {
  byId("query").value = query;
  byId("list").focus({ preventScroll: true });

  // With the query in the address, a reload or a bookmark brings the results back.
  history.replaceState(null, "", `/?${new URLSearchParams({ query })}`);
  deck.search(query);
}

/** Open the first list. After the server was gone, load again only what has failed. */
function connect() {
  if (hasStarted) {
    editor.retry();
    if (deck.error) {
      deck.reload();
    }
    return;
  }
  hasStarted = true;

  // The token has become a cookie, and should not stay where it can be seen or bookmarked.
  const query = new URLSearchParams(location.search).get("query");
  history.replaceState(null, "", "/");

  if (query && status.latest.search !== "off") {
    search(query);
  } else if (status.latest.has_labels) {
    byId("list").focus({ preventScroll: true });
    deck.browse("pending");
  } else {
    byId("query").focus();
    deck.search("");
  }
}

deck.addEventListener("change", () => {
  list.draw(deck);
  drawFrame(deck);
  editor.show(deck.current, deck.upcoming);
});

byId("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  search(byId("query").value.trim());
});

// Someone who comes back to the page may have indexed the videos again meanwhile.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) {
    status.checkVideos();
  }
});

connectControls([...Object.keys(pageCommands), ...Object.keys(entryCommands)], commandOf);
status.watch();
