// Plays a video, and loops a span of it. It sends the event "change" whenever there is news.

import { clamp } from "./spans.js";
import { Stream } from "./stream.js";

// A browser may report a time that is a little before the one that was sought.
const TOLERANCE_SECONDS = 0.001;

const UPDATE_MS = 40;
const MEDIA_EVENTS = ["loadeddata", "timeupdate", "seeked", "waiting", "playing", "ended"];

export class Player extends EventTarget {
  /** Why the video cannot be played, or null. */
  error = null;

  #element;
  #stream = null;
  #span = null;
  #upcoming = null; // the video and the time that will probably be asked for next
  #isPreparing = false;
  #wantsToPlay = false;
  #previousTime = 0;
  #timer;

  constructor(element) {
    super();
    this.#element = element;

    for (const name of MEDIA_EVENTS) {
      element.addEventListener(name, () => this.#update());
    }
    element.addEventListener("error", () => {
      this.#fail(this.#stream, new Error("The browser could not decode this stretch."));
    });
  }

  /** The video's length in seconds, or null until it is known. */
  get duration() {
    return this.#stream?.duration ?? null;
  }

  get time() {
    return this.#hasMetadata ? this.#element.currentTime : this.#previousTime;
  }

  get isPlaying() {
    return this.#wantsToPlay;
  }

  /** Whether any of the video has failed to load, even a part that is not reached yet. */
  get hasFailed() {
    return Boolean(this.error || this.#stream?.hasFailures);
  }

  get isWaiting() {
    const { readyState, seeking, HAVE_CURRENT_DATA, HAVE_FUTURE_DATA } = this.#element;
    const neededState = this.#wantsToPlay ? HAVE_FUTURE_DATA : HAVE_CURRENT_DATA;
    return !this.error && (seeking || readyState < neededState);
  }

  get #hasMetadata() {
    return this.#element.readyState >= HTMLMediaElement.HAVE_METADATA;
  }

  /** The stretch that is looped. Where a span lies beyond the video's end, it is all of it. */
  get #loop() {
    const duration = this.duration ?? Infinity;
    if (!this.#span || this.#span[0] >= duration) {
      return [0, duration];
    }
    return [this.#span[0], Math.min(this.#span[1], duration)];
  }

  /** Show a video from `time` on. What is loaded of the same video is kept. */
  async open(video, time) {
    if (this.#stream?.video === video && !this.hasFailed) {
      this.seek(time);
      return;
    }

    this.close();
    this.#previousTime = time;
    const stream = new Stream(video);
    this.#stream = stream;

    try {
      await stream.attach(this.#element);
      this.seek(this.#previousTime);
    } catch (error) {
      this.#fail(stream, error);
    }
  }

  /** Show nothing. With an `error`, say why. */
  close(error = null) {
    this.#stream?.close();
    this.#stream = null;
    this.#previousTime = 0;
    this.error = error;

    // The last video's picture must not stand for the next one's.
    this.#element.removeAttribute("src");
    this.#element.load();
    this.#update();
  }

  /** Loop this span from now on, or the whole video if it is null. */
  setLoop(span) {
    this.#span = span;
  }

  /** Name what will probably be played next, to be prepared once this video has what it needs. */
  expect(video, time) {
    this.#upcoming = { video, time };
  }

  seek(time) {
    const lastTime = (this.duration ?? Infinity) - TOLERANCE_SECONDS;
    this.#previousTime = clamp(time, 0, lastTime);
    if (this.#stream?.isOpen) {
      this.#element.currentTime = this.#previousTime;
    }
    this.#update();
  }

  /** Play the loop from its start. */
  replay() {
    this.seek(this.#loop[0] + TOLERANCE_SECONDS);
    this.setPlaying(true);
  }

  setPlaying(isPlaying) {
    this.#wantsToPlay = isPlaying;
    this.#update();
  }

  #update() {
    if (this.#stream?.isOpen && !this.error) {
      this.#steer();
      this.#fill();
    }
    this.dispatchEvent(new Event("change"));

    // "timeupdate" comes only four times a second, which would overshoot the span's end.
    clearTimeout(this.#timer);
    if (!this.#element.paused && !this.isWaiting) {
      this.#timer = setTimeout(() => this.#update(), UPDATE_MS);
    }
  }

  /** Start or stop the element, and send it back when it plays across the loop's end. */
  #steer() {
    const element = this.#element;
    if (!this.#wantsToPlay) {
      element.pause();
      return;
    }

    // Someone who has skipped past the span is looking around, and is left to play on.
    const [start, end] = this.#loop;
    const hasCrossedEnd = this.#previousTime < end && this.time >= end;
    if (hasCrossedEnd || element.ended) {
      element.currentTime = start + TOLERANCE_SECONDS;
    }
    this.#previousTime = this.time;

    if (element.paused) {
      // This is refused whenever a pause or another video comes first, which is no fault.
      element.play().catch(() => {});
    }
  }

  async #fill() {
    const stream = this.#stream;
    try {
      const isFull = await stream.fill(() => ({ time: this.time, loop: this.#loop }));
      if (isFull) {
        await this.#prepareUpcoming(stream);
      }
    } catch (error) {
      this.#fail(stream, error);
    }
  }

  async #prepareUpcoming(stream) {
    if (!this.#upcoming || this.#isPreparing) {
      return;
    }

    const { video, time } = this.#upcoming;
    this.#upcoming = null;
    this.#isPreparing = true;
    await stream.prepare(video, time);
    this.#isPreparing = false;
  }

  #fail(stream, error) {
    // The requests of a stream that was closed fail too, and nobody needs to hear of that.
    if (stream && stream === this.#stream) {
      this.error = error;
      this.#element.pause();
      this.#update();
    }
  }
}
