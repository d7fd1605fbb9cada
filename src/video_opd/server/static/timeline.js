// A close view of the span and what surrounds it, with a handle for each edge.

import { byId } from "./dom.js";
import { formatTime } from "./format.js";
import { clamp, edgeOf, toHundredths } from "./spans.js";

const MIN_CONTEXT_SECONDS = 4;
const MIN_TICK_PIXELS = 64;
const TICK_SECONDS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 14400, 86400];
const ARROW_DIRECTIONS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

export class Timeline {
  #track = byId("track");
  #handles = { start: byId("start-handle"), end: byId("end-handle") };
  #actions;

  #view = [0, 1]; // the stretch that the track shows
  #viewKey = ""; // what the view was fitted to
  #span = null;
  #isDragging = false;

  /** `actions` has seek(time), moveEdge(edge, time), nudge(edge, direction, event), redraw(). */
  constructor(actions) {
    this.#actions = actions;

    this.#track.addEventListener("pointerdown", (event) => this.#startDrag(event));
    for (const [edge, handle] of Object.entries(this.#handles)) {
      handle.addEventListener("keydown", (event) => this.#nudgeByKey(edge, event));
    }
    new ResizeObserver(() => this.#drawTicks()).observe(this.#track);
  }

  draw({ span, proposed, time, duration, state }) {
    this.#span = span;
    this.#track.className = state;

    // The ground must not move under the pointer.
    if (!this.#isDragging) {
      this.#fitView(span ?? [0, duration], time, duration);
    }

    this.#place(byId("playhead"), [time, time]);
    this.#place(byId("span"), span);
    this.#place(byId("proposed"), state === "pending" ? null : proposed);

    for (const [edge, handle] of Object.entries(this.#handles)) {
      const edgeTime = span ? edgeOf(span, edge) : 0;
      this.#place(handle, span && [edgeTime, edgeTime]);
      handle.ariaValueMax = duration;
      handle.ariaValueNow = edgeTime;
      handle.ariaValueText = formatTime(edgeTime);
    }
  }

  /** Show the span with some context, and the player's time too if that has left the view. */
  #fitView([start, end], time, duration) {
    const key = [start, end, duration].join();
    const showsTime = this.#view[0] <= time && time <= this.#view[1];
    if (key === this.#viewKey && showsTime && !this.#isFarTooWide([start, end], time)) {
      return;
    }

    const first = Math.min(start, time);
    const last = Math.max(end, time);
    const context = contextFor(last - first);
    this.#view = [Math.max(0, first - context), Math.min(Math.max(duration, end), last + context)];
    this.#viewKey = key;
    this.#drawTicks();
  }

  /** Return whether the view is still zoomed out, though the player is back in the span. */
  #isFarTooWide([start, end], time) {
    const neededSeconds = end - start + 2 * contextFor(end - start);
    const isInSpan = start <= time && time <= end;
    return isInSpan && this.#view[1] - this.#view[0] > 1.1 * neededSeconds;
  }

  /** Put an element over a span, or hide it if there is none. */
  #place(element, span) {
    element.hidden = !span;
    if (span) {
      element.style.setProperty("--from", this.#shareOf(span[0]));
      element.style.setProperty("--to", this.#shareOf(span[1]));
    }
  }

  #shareOf(time) {
    const [first, last] = this.#view;
    return clamp((time - first) / (last - first), 0, 1);
  }

  /** Return the time under the pointer. Beside the track, that is beyond the view. */
  #timeAt(event) {
    const [first, last] = this.#view;
    const box = this.#track.getBoundingClientRect();
    return first + ((event.clientX - box.left) / box.width) * (last - first);
  }

  #drawTicks() {
    const [first, last] = this.#view;
    const minSeconds = ((last - first) * MIN_TICK_PIXELS) / this.#track.clientWidth;
    const step = TICK_SECONDS.find((seconds) => seconds >= minSeconds);

    const ticks = [];
    for (let time = Math.ceil(first / step) * step; time < last; time += step) {
      const tick = document.createElement("span");
      tick.className = "tick";
      tick.textContent = formatTime(time, 0);
      this.#place(tick, [time, time]);
      ticks.push(tick);
    }
    byId("ticks").replaceChildren(...ticks);
  }

  /** Drag the handle that was pressed, or else the player's time. */
  #startDrag(event) {
    if (event.button !== 0 || this.#isDragging) {
      return;
    }

    let follow = (move) => this.#actions.seek(this.#timeAt(move));
    const edge = Object.keys(this.#handles).find((name) => this.#handles[name] === event.target);
    if (edge) {
      // The edge keeps its distance from the pointer, so that grabbing it does not move it.
      const offset = edgeOf(this.#span, edge) - this.#timeAt(event);
      follow = (move) => this.#actions.moveEdge(edge, toHundredths(this.#timeAt(move) + offset));
    }

    const endDrag = () => {
      this.#track.removeEventListener("pointermove", follow);
      this.#isDragging = false;
      this.#actions.redraw();
    };

    this.#isDragging = true;
    this.#track.setPointerCapture(event.pointerId);
    this.#track.addEventListener("pointermove", follow);
    this.#track.addEventListener("lostpointercapture", endDrag, { once: true });
    if (!edge) {
      follow(event);
    }
  }

  #nudgeByKey(edge, event) {
    const direction = ARROW_DIRECTIONS[event.key];
    if (direction) {
      event.preventDefault();
      this.#actions.nudge(edge, direction, event);
    }
  }
}

/** Return the seconds to show on each side of a stretch of this length. */
function contextFor(seconds) {
  return Math.max(MIN_CONTEXT_SECONDS, seconds / 2);
}
