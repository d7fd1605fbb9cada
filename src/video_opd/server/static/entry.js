// One moment of the list: the server's record of an item, and what is not saved yet.

const STATUS_LABELS = { pending: "", accepted: "Accepted", rejected: "Rejected" };

export class Entry {
  /** The span with the edges that the person has moved, until it is accepted. */
  draft = null;

  constructor(record) {
    this.record = record;

    // Only a search gives these, and a decision's answer does not repeat them.
    this.hit = record.hit;
    this.score = record.score;
    this.isLearned = record.is_learned;
    this.confidence = record.confidence;
    this.thumbnailTime = record.best_time ?? middleOf(record.span ?? record.stretch ?? [0, 0]);
  }

  /** Return a span that the person is adding to another entry's video. */
  static added(other, span) {
    const { query, video, video_name } = other.record;
    const entry = new Entry({ query, video, video_name, span, kind: "span", status: "pending" });
    entry.draft = span;
    return entry;
  }

  /** Whether the server has yet to hear of it. */
  get isNew() {
    return this.record.id === undefined;
  }

  get span() {
    return this.draft ?? this.record.span;
  }

  /** The time from which it is played. */
  get startTime() {
    const [start] = this.span ?? this.record.stretch ?? [0];
    return start;
  }

  /** What names it in a decision, with the version that the person has seen. */
  get target() {
    return { item: this.hit ?? this.record.id, version: this.record.version };
  }

  get isPending() {
    return this.record.status === "pending";
  }

  /** Its status, or "unsaved". The style sheets have a class for each. */
  get state() {
    return this.draft ? "unsaved" : this.record.status;
  }

  get stateLabel() {
    return this.draft ? "Not saved" : STATUS_LABELS[this.record.status];
  }

  get scoreLabel() {
    if (Number.isFinite(this.confidence)) {
      return `Confidence ${this.confidence.toFixed(2)}`;
    }
    if (Number.isFinite(this.score)) {
      return `${this.isLearned ? "Learned score" : "Score"} ${this.score.toFixed(3)}`;
    }
    return "";
  }

  /** Take the server's latest record, and drop what was not saved. */
  update(record) {
    this.record = record;
    this.draft = null;
  }
}

function middleOf([start, end]) {
  return (start + end) / 2;
}
