// The entries that are listed, and which of them is current. It sends the event "change".
//
// Its view is "search" for a query's results, "pending" for the labels that are left to review, or
// "all" for every label and every decision.

import * as api from "./api.js";
import { Entry } from "./entry.js";

const PAGE_SIZE = 50;
const HITS_PER_STEP = 20;
const MAX_HITS = 100;

export class Deck extends EventTarget {
  view = "search";
  query = "";
  entries = [];
  current = null;
  offset = 0; // of the first entry, among all those of the view
  total = 0;
  hasMore = false;
  isLoading = false;
  error = null;

  #top = HITS_PER_STEP;
  #fetched = []; // the entries that came with the page, without any that were put in since
  #loading = new AbortController();

  /** The next entry that is still to be decided, if there is one. */
  get upcoming() {
    const later = this.entries.slice(this.entries.indexOf(this.current) + 1);
    return later.find((entry) => entry.isPending);
  }

  /** List a query's results. Without a query, the list is empty. */
  async search(query, top = HITS_PER_STEP) {
    this.query = query;
    this.#top = top;

    await this.#load("search", 0, async (signal) => {
      const hits = query ? await api.get("search", { query, top }, signal) : [];
      return { items: hits, total: hits.length, hasMore: hits.length === top && top < MAX_HITS };
    });
  }

  /** List a page of the view "pending" or "all". */
  async browse(view, offset = 0) {
    await this.#load(view, offset, async (signal) => {
      const parameters = { offset, limit: PAGE_SIZE, pending_only: view === "pending" };
      const page = await api.get("items", parameters, signal);
      return { ...page, hasMore: offset + page.items.length < page.total };
    });

    // Another tab has decided so many that the page lies beyond the list's end.
    if (this.offset > 0 && !this.current && !this.isLoading && !this.error) {
      await this.browse(view);
    }
  }

  async reload() {
    if (this.view === "search") {
      await this.search(this.query, this.#top);
    } else {
      await this.browse(this.view, this.offset);
    }
  }

  async nextPage() {
    if (this.view === "search") {
      // The search may have learned from the decisions, and then new hits can stand anywhere.
      const seenIds = new Set(this.#fetched.map((entry) => entry.record.id));
      await this.search(this.query, this.#top + HITS_PER_STEP);
      this.select(this.entries.find((entry) => !seenIds.has(entry.record.id)) ?? this.current);
      return;
    }

    // What has been decided has left the pending items, so the next page has moved up.
    let passed = this.#fetched;
    if (this.view === "pending") {
      passed = passed.filter((entry) => entry.isPending);
    }
    await this.browse(this.view, this.offset + passed.length);
  }

  async previousPage() {
    await this.browse(this.view, Math.max(0, this.offset - PAGE_SIZE));
  }

  select(entry) {
    this.current = entry;
    this.changed();
  }

  /** Go one entry down or up, and turn the page of labels at its end. */
  async step(direction) {
    const neighbour = this.entries[this.entries.indexOf(this.current) + direction];
    if (neighbour) {
      this.select(neighbour);
    } else if (direction > 0 && this.hasMore && this.view !== "search") {
      await this.nextPage();
    } else if (direction < 0 && this.offset > 0) {
      await this.previousPage();
      this.select(this.entries.at(-1) ?? null);
    }
  }

  /** Go on to what should be decided next, if there is any such thing. */
  async advance() {
    if (this.upcoming) {
      this.select(this.upcoming);
    } else if (this.view === "pending" && this.hasMore) {
      await this.nextPage();
    } else if (this.view === "pending") {
      // The person may have skipped some, and those come round again.
      await this.browse("pending");
    }
  }

  /** Put an entry in after the current one, and go to it. */
  insert(entry) {
    this.entries.splice(this.entries.indexOf(this.current) + 1, 0, entry);
    this.select(entry);
  }

  remove(entry) {
    const index = this.entries.indexOf(entry);
    this.entries.splice(index, 1);
    this.select(this.entries[Math.max(0, index - 1)] ?? null);
  }

  /** Take in the server's latest record of an item and go to it, wherever it was listed. */
  reveal(record) {
    const entry = this.entries.find((listed) => listed.record.id === record.id);
    if (entry) {
      entry.update(record);
      this.select(entry);
    } else {
      this.insert(new Entry(record));
    }
  }

  changed() {
    this.dispatchEvent(new Event("change"));
  }

  async #load(view, offset, fetchPage) {
    // Only the latest request counts, and the server need not work on an earlier one.
    this.#loading.abort();
    this.#loading = new AbortController();
    const { signal } = this.#loading;

    this.view = view;
    this.offset = offset;
    this.#show({ isLoading: true });

    const page = await fetchPage(signal).catch((error) => ({ error }));
    if (!signal.aborted) {
      this.#show(page);
    }
  }

  #show({ items = [], total = 0, hasMore = false, isLoading = false, error = null }) {
    Object.assign(this, { total, hasMore, isLoading, error });
    this.#fetched = items.map((record) => new Entry(record));
    this.entries = [...this.#fetched];
    this.select(this.entries[0] ?? null);
  }
}
