// Saves decisions. The page shows a decision only once the server has said that it is saved.

import * as api from "./api.js";
import { tell } from "./dom.js";
import { formatSpan } from "./format.js";

const NOT_SAVED = "This decision was not saved.";
const EDGES_MOVED =
  "Nothing was rejected, since you have moved the edges. Accept them, or discard them first.";

export class Decisions {
  #deck;
  #onCounts;

  /** `onCounts` is given the review's counts after each decision. */
  constructor(deck, onCounts) {
    this.#deck = deck;
    this.#onCounts = onCounts;
  }

  async accept() {
    const entry = this.#deck.current;
    if (entry.isNew) {
      const { video, query } = entry.record;
      entry.update(await this.#save("add", { video, query, span: entry.span }));
      this.#deck.changed();
      tell(`Added ${formatSpan(entry.span)}.`);
      return;
    }

    entry.update(await this.#save("accept", { ...entry.target, span: entry.draft }));
    await this.#goOnFrom(entry, "Accepted");
  }

  async reject() {
    const entry = this.#deck.current;
    if (entry.isNew) {
      this.discard();
      return;
    }

    // The server would reject the span that it knows, which is not the one on screen.
    if (entry.draft) {
      tell(EDGES_MOVED, { isProblem: true });
      return;
    }

    entry.update(await this.#save("reject", entry.target));
    await this.#goOnFrom(entry, "Rejected");
  }

  /** Drop the edges that are not saved, or the whole span if it is new. */
  discard() {
    const entry = this.#deck.current;
    if (entry.isNew) {
      this.#deck.remove(entry);
    } else {
      entry.draft = null;
      this.#deck.changed();
    }
  }

  /** Take back the last thing that this tab did, be it saved or not. */
  async undo() {
    if (this.#deck.current?.draft) {
      this.discard();
      return;
    }
    this.#showUndone(await this.#save("undo"));
  }

  /** Take back the last decision on the current entry, whoever made it. */
  async takeBack() {
    const entry = this.#deck.current;
    if (!entry.isPending) {
      this.#showUndone(await this.#save("undo-item", entry.target));
    }
  }

  #showUndone(record) {
    if (!record) {
      tell("This tab has no decision left to undo.");
      return;
    }

    this.#deck.reveal(record);

    // Version 0 says that the review no longer holds it. Only a search has a reason to list it.
    if (record.version === 0 && !this.#deck.current.hit) {
      this.#deck.remove(this.#deck.current);
    }

    // The item may belong to an earlier search, and then nothing else shows what was taken back.
    tell(`Undone: “${record.query}” in ${record.video_name}.`);
  }

  async #goOnFrom(entry, verdict) {
    const what = entry.span ? ` ${formatSpan(entry.span)}` : "";
    tell(`${verdict}${what}.`);

    this.#deck.changed();
    if (this.#deck.current === entry) {
      await this.#deck.advance();
    }
  }

  /** Return the item's record once the decision is saved. Otherwise say why not, and throw. */
  async #save(action, body) {
    try {
      const { item, counts } = await api.decide(action, body);
      this.#onCounts(counts);
      return item;
    } catch (error) {
      if (error.item) {
        this.#deck.reveal(error.item);
      }
      const reason = error.isServerGone ? "Try again when the server is back." : error.message;
      tell(`${NOT_SAVED} ${reason}`, { isProblem: true });
      throw error;
    }
  }
}
