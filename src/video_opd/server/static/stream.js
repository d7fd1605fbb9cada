// Feeds a <video> with the segments that it is about to play.
//
// Each segment is placed at its true time, so the element's `currentTime` is the video's own time
// everywhere, though only a few seconds of it have been loaded.

import * as api from "./api.js";

const SEGMENT_TYPE = 'video/mp4; codecs="avc1.42C01F"';
const SEGMENTS_AHEAD = 3;
const MAX_LOADED_SEGMENTS = 20;
const STALL_SECONDS = 0.5; // a browser stops up to this long before the end of what it has

// An iPhone has only the managed kind.
const Source = window.MediaSource ?? window.ManagedMediaSource;

/** Return a promise of an event's next occurrence. */
function nextEvent(target, name) {
  return new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));
}

export class Stream {
  /** The video's length in seconds, or null until the server has told it. */
  duration = null;

  #segmentSeconds;
  #source;
  #buffer;
  #loaded = new Set(); // the segments' numbers, oldest first
  #failures = new Map(); // the errors of the segments that cannot be read, by number
  #isFilling = false;
  #closing = new AbortController();

  constructor(video) {
    this.video = video;
  }

  get isOpen() {
    return Boolean(this.#buffer);
  }

  /** Learn the video's length, and become the element's source. */
  async attach(element) {
    if (!Source?.isTypeSupported(SEGMENT_TYPE)) {
      throw new Error("This browser cannot play H.264. Open the page in another one.");
    }

    const details = await api.get(`videos/${this.video}`, {}, this.#closing.signal);
    this.#closing.signal.throwIfAborted();
    this.duration = details.duration;
    this.#segmentSeconds = details.segment_seconds;

    this.#source = new Source();
    const url = URL.createObjectURL(this.#source);
    element.src = url;
    await nextEvent(this.#source, "sourceopen");
    URL.revokeObjectURL(url);

    this.#source.duration = this.duration;
    this.#buffer = this.#source.addSourceBuffer(SEGMENT_TYPE);
  }

  get hasFailures() {
    return this.#failures.size > 0;
  }

  close() {
    this.#closing.abort();
  }

  /**
   * Load what is missing of the next few seconds, and return whether this call has done that.
   * `playhead` is asked after each segment, since the person may have gone elsewhere meanwhile.
   */
  async fill(playhead) {
    if (this.#isFilling || !this.isOpen) {
      return false;
    }

    this.#isFilling = true;
    try {
      while (!this.#closing.signal.aborted) {
        const wanted = this.#upcomingSegments(playhead());
        const missing = wanted.find((number) => this.#isUntried(number));
        this.#throwIfUnreadable(playhead().time);
        if (missing === undefined) {
          return true;
        }
        await this.#makeRoom(wanted);
        await this.#load(missing);
      }
      return false;
    } finally {
      this.#isFilling = false;
    }
  }

  #isUntried(number) {
    return !this.#loaded.has(number) && !this.#failures.has(number);
  }

  /** Damage further on must not hide a span that can be played, so it is told on arrival. */
  #throwIfUnreadable(time) {
    for (const number of [this.#segmentAt(time), this.#segmentAt(time + STALL_SECONDS)]) {
      if (this.#failures.has(number)) {
        throw this.#failures.get(number);
      }
    }
  }

  /** Return the numbers of the segments that will be played next, in that order. */
  #upcomingSegments({ time, loop: [start, end] }) {
    const loopsAfter = time <= end ? this.#segmentAt(end) : this.#segmentAt(this.duration);

    const numbers = [this.#segmentAt(time)];
    while (numbers.length < SEGMENTS_AHEAD) {
      const last = numbers.at(-1);
      numbers.push(last >= loopsAfter ? this.#segmentAt(start) : last + 1);
    }

    // Without the footage just after a loop, the browser would stall short of its end.
    numbers.push(this.#segmentAt(time + this.#segmentSeconds));
    return numbers;
  }

  #segmentAt(time) {
    const lastMillisecond = this.duration - 0.001;
    return Math.max(0, Math.floor(Math.min(time, lastMillisecond) / this.#segmentSeconds));
  }

  async #load(number) {
    let bytes;
    try {
      bytes = await api.segment(this.video, number, this.#closing.signal);
    } catch (error) {
      this.#failures.set(number, error);
      return;
    }

    this.#buffer.timestampOffset = number * this.#segmentSeconds;
    this.#buffer.appendBuffer(bytes);
    await nextEvent(this.#buffer, "updateend");
    this.#loaded.add(number);

    // Otherwise the browser would wait for more, and never show the video's last frames.
    if (this.#loaded.has(this.#segmentAt(this.duration))) {
      this.#source.endOfStream();
    }
  }

  /** Drop the oldest segment, before the browser runs out of room and drops any that it likes. */
  async #makeRoom(wanted) {
    if (this.#loaded.size < MAX_LOADED_SEGMENTS) {
      return;
    }

    const oldest = [...this.#loaded].find((number) => !wanted.includes(number));
    this.#loaded.delete(oldest);
    this.#buffer.remove(oldest * this.#segmentSeconds, (oldest + 1) * this.#segmentSeconds);
    await nextEvent(this.#buffer, "updateend");
  }

  /** Have the server prepare the segment at a time of some video, so that it starts at once. */
  async prepare(video, time) {
    const number = Math.floor(time / this.#segmentSeconds);

    try {
      // The first time, a long video's length is slow to measure too.
      await api.get(`videos/${video}`, {}, this.#closing.signal);
      await api.segment(video, number, this.#closing.signal);
    } catch {
      // If it cannot be read, the person hears of that on getting there.
    }
  }
}
