// What surrounds the list: its tabs, its pages, and the advice that stands in for an empty one.

import { byId, setText } from "./dom.js";
import { formatCount } from "./format.js";

export const VIEWS = ["search", "pending", "all"];

export function drawFrame(deck) {
  for (const view of VIEWS) {
    byId(`view-${view}`).ariaCurrent = view === deck.view;
  }
  drawPages(deck);

  byId("empty").hidden = Boolean(deck.current);
  if (!deck.current) {
    const [title, advice] = adviceFor(deck);
    setText(byId("empty-title"), title);
    setText(byId("empty-advice"), advice);
  }
}

function drawPages({ view, entries, offset, total, hasMore }) {
  byId("pages").hidden = !hasMore && offset === 0;
  byId("previous-page").disabled = offset === 0;
  byId("next-page").disabled = !hasMore;

  const last = Math.min(total, offset + entries.length);
  let label = `${formatCount(offset + 1)} to ${formatCount(last)} of ${formatCount(total)}`;
  if (view === "search") {
    label = `The best ${total}`;
  }
  setText(byId("page-label"), entries.length ? label : "");
}

/** Return a title that says why nothing is listed, and a sentence on what to do next. */
function adviceFor({ view, query, isLoading, error }) {
  if (error) {
    return [view === "search" ? "The search failed" : "The list did not load", error.message];
  }
  if (isLoading) {
    return [view === "search" ? `Searching for “${query}”…` : "Loading…", ""];
  }

  if (view === "pending") {
    return [
      "Nothing is left to review",
      "Train on your decisions with the command below. To change one, look under All.",
    ];
  }
  if (view === "all") {
    return ["Nothing is decided yet", "What you accept, reject or add will be listed here."];
  }
  if (query) {
    return [
      `Nothing was found for “${query}”`,
      "Try other words for what the picture shows. To add footage, run video-opd index again.",
    ];
  }
  return [
    "Search your videos",
    "Describe what the picture shows, and press Enter. " +
      "Then accept, reject or correct the results, and the next search learns from that.",
  ];
}
