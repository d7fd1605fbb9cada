// Shows the current entry, plays it, and lets the person move its edges.

import { byId, setText, showText } from "./dom.js";
import { formatSpan, formatTime } from "./format.js";
import { Player } from "./player.js";
import { edgeOf, spanFrom, toHundredths, withEdgeMoved } from "./spans.js";
import { Timeline } from "./timeline.js";

const FINE_SECONDS = 0.1;
const COARSE_SECONDS = 1;

// The start shows the span's first frame and the end its last, so each looks a little inwards.
const INWARDS_SECONDS = { start: 0.002, end: -0.002 };

const NOT_FOUND = new Error(
  "This video was not found. Start the server with --videos and the folder that holds it, " +
    "or go on to the next moment.",
);
const HOW_TO_MARK = "mark its start and its end with Here, and accept";
const QUESTIONS = {
  none: `The label says that this never happens. Accept if that is so. Otherwise ${HOW_TO_MARK}.`,
  unlabelled: `This query has no label yet. Find the moment, ${HOW_TO_MARK}.`,
  faulty: `To fix it, find the moment, ${HOW_TO_MARK}. To leave it out, reject it.`,
};

export class Editor {
  player = new Player(byId("video"));

  #entry = null;
  #onEdit;
  #timeline = new Timeline({
    seek: (time) => this.player.seek(time),
    moveEdge: (edge, time) => this.moveEdge(edge, time),
    nudge: (edge, direction, event) => this.nudge(edge, direction, event),
    redraw: () => this.#drawPlayer(),
  });

  /** `onEdit` is called whenever the person has changed the entry. */
  constructor(onEdit) {
    this.#onEdit = onEdit;
    this.player.addEventListener("change", () => this.#drawPlayer());

    byId("position").addEventListener("input", (event) => {
      this.player.seek(event.target.valueAsNumber);
    });
    byId("new-query").addEventListener("input", (event) => {
      this.#entry.record.query = event.target.value;
    });
    for (const edge of ["start", "end"]) {
      byId(edge).addEventListener("change", (event) => {
        this.putEdge(edge, event.target.valueAsNumber);
      });
    }
  }

  /** The stretch of the video that the entry's span must stay in. */
  get #limits() {
    const duration = this.player.duration ?? Infinity;
    const [start, end] = this.#entry.record.stretch ?? [0, duration];
    return [start, Math.min(end, duration)];
  }

  /** Show an entry, or nothing. `upcoming` is the one that will probably follow. */
  show(entry, upcoming) {
    const isAnother = entry !== this.#entry;
    this.#entry = entry;
    byId("editor").hidden = !entry;

    if (entry) {
      this.player.setLoop(entry.span ?? entry.record.stretch);
      this.#drawEntry();
    }
    if (isAnother) {
      this.#start(upcoming);
    }
    this.#drawPlayer();
  }

  /** Load the video again, after it has failed. */
  retry() {
    if (this.player.hasFailed && this.#entry?.record.video) {
      this.player.open(this.#entry.record.video, this.#entry.startTime + INWARDS_SECONDS.start);
    }
  }

  /** Move the "start" or the "end" one step. With Shift held in the event, the step is longer. */
  nudge(edge, direction, event) {
    if (this.#entry.span) {
      const step = event.shiftKey ? COARSE_SECONDS : FINE_SECONDS;
      this.moveEdge(edge, edgeOf(this.#entry.span, edge) + direction * step);
    }
  }

  /** Move an edge towards a time, but not past the other edge. */
  moveEdge(edge, time) {
    const { span } = this.#entry;
    const [, latest] = this.#limits;

    // A label that lies after the video's end has no edge to keep, so all of it comes inside.
    if (span[0] >= latest) {
      this.#edit(spanFrom(edge, time, this.#limits), edge);
    } else {
      this.#edit(withEdgeMoved(span, edge, time, this.#limits), edge);
    }
  }

  /** Put an edge at a time. If that is past the other edge, the whole span goes there. */
  putEdge(edge, time) {
    if (Number.isNaN(time)) {
      this.#drawEntry();
      return;
    }

    const span = this.#entry.span;
    const keepsOtherEdge = span && (edge === "start" ? time < span[1] : time > span[0]);
    if (keepsOtherEdge) {
      this.moveEdge(edge, time);
    } else {
      this.#edit(spanFrom(edge, time, this.#limits), edge);
    }
  }

  /** Put an edge where the player is. */
  putEdgeHere(edge) {
    this.putEdge(edge, toHundredths(this.player.time));
  }

  /** Return a first guess at a span that begins where the player is. */
  spanAtPlayhead() {
    const { time, duration } = this.player;
    return spanFrom("start", toHundredths(time), [0, duration ?? Infinity]);
  }

  /** Take a span as the entry's draft, and stop on the frame at the edge that has moved. */
  #edit(span, edge) {
    const isAsSaved = !this.#entry.isNew && span.join() === this.#entry.record.span?.join();
    this.#entry.draft = isAsSaved ? null : span;

    this.player.setPlaying(false);
    this.player.seek(edgeOf(span, edge) + INWARDS_SECONDS[edge]);
    this.#onEdit();
  }

  #start(upcoming) {
    const entry = this.#entry;
    if (!entry?.record.video) {
      this.player.close(entry ? NOT_FOUND : null);
      return;
    }

    this.player.open(entry.record.video, entry.startTime + INWARDS_SECONDS.start);
    const avoidsMotion = matchMedia("(prefers-reduced-motion: reduce)").matches;
    this.player.setPlaying(!entry.isNew && !avoidsMotion);
    if (upcoming?.record.video) {
      this.player.expect(upcoming.record.video, upcoming.startTime);
    }
  }

  #drawEntry() {
    const entry = this.#entry;
    const { record, span } = entry;

    setText(byId("title"), entry.isNew ? "New span:" : record.query);
    byId("new-query").hidden = !entry.isNew;
    byId("new-query").value = record.query;
    byId("state").className = `badge ${entry.state}`;
    setText(byId("state"), entry.draft ? "Not saved until you accept it" : entry.stateLabel);

    const facts = [record.video_name, span && formatSpan(span), entry.scoreLabel];
    setText(byId("source"), facts.filter(Boolean).join(" · "));
    showText(byId("question"), entry.isPending ? questionAbout(record) : null);

    byId("start").value = span?.[0] ?? "";
    byId("end").value = span?.[1] ?? "";
    byId("add").disabled = !record.video;
    byId("discard").hidden = !entry.draft;
    byId("take-back").hidden = entry.isPending || Boolean(entry.draft);
  }

  #drawPlayer() {
    if (!this.#entry) {
      return;
    }

    const { time, duration, error, isPlaying, isWaiting } = this.player;
    byId("preparing").hidden = !isWaiting;
    byId("video-error").hidden = !error;
    setText(byId("video-error-text"), error?.message ?? "");
    byId("file-advice").hidden = !error?.isMistake;
    byId("retry").hidden = error === NOT_FOUND;
    setText(byId("play-label"), isPlaying ? "Pause" : "Play");

    const length = duration === null ? "…" : formatTime(duration, 0);
    setText(byId("clock"), `${formatTime(time)} / ${length}`);
    byId("position").max = duration ?? 0;
    byId("position").value = time;
    byId("position").ariaValueText = formatTime(time, 0);

    // Until the video's length is known, it is taken to be just long enough.
    const { span, state, record } = this.#entry;
    const knownLength = duration ?? Math.max(time, span?.[1] ?? 1);
    this.#timeline.draw({ span, state, time, proposed: record.proposed, duration: knownLength });
  }
}

/** Return what the person must know about an item that is no ordinary span, or else nothing. */
function questionAbout({ kind, problem }) {
  const sentences = [problem && `This row has a problem: ${problem}.`, QUESTIONS[kind]];
  return sentences.filter(Boolean).join(" ");
}
