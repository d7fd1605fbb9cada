// Draws the entries as a list of cards.

import { thumbnailUrl } from "./api.js";
import { byId, setText } from "./dom.js";
import { formatCount, formatSpan } from "./format.js";
import { forgetThumbnail, requestThumbnail } from "./thumbnails.js";

const WITHOUT_SPAN = { none: "Never happens", unlabelled: "No label", faulty: "Faulty row" };

export class CardList {
  #list = byId("list");
  #cards = new Map(); // by entry
  #current = null;
  #onChoose;

  constructor(onChoose) {
    this.#onChoose = onChoose;
  }

  /** Bring the cards up to date. Those that stay keep their pictures. */
  draw({ entries, current, view, offset }) {
    this.#list.dataset.view = view;
    this.#removeAllBut(entries);

    for (const [index, entry] of entries.entries()) {
      const card = this.#cards.get(entry) ?? this.#addCard(entry, index);
      card.id = `card-${index}`;
      card.ariaSelected = entry === current;
      fillCard(card, entry, offset + index + 1);
    }

    const currentCard = this.#cards.get(current);
    this.#list.setAttribute("aria-activedescendant", currentCard?.id ?? "");
    if (currentCard && current !== this.#current) {
      this.#scrollTo(currentCard);
    }
    this.#current = current;
  }

  #removeAllBut(entries) {
    for (const [entry, card] of this.#cards) {
      if (!entries.includes(entry)) {
        forgetThumbnail(card.querySelector("img"));
        card.remove();
        this.#cards.delete(entry);
      }
    }
  }

  #addCard(entry, index) {
    const card = byId("card").content.firstElementChild.cloneNode(true);
    card.addEventListener("click", () => this.#onChoose(entry));
    if (entry.record.video) {
      const url = thumbnailUrl(entry.record.video, entry.thumbnailTime);
      requestThumbnail(card.querySelector("img"), url);
    }

    this.#list.insertBefore(card, this.#list.children[index] ?? null);
    this.#cards.set(entry, card);
    return card;
  }

  /** Scroll the list alone. In a narrow window, the page would take the buttons away with it. */
  #scrollTo(card) {
    const { scrollX, scrollY } = window;
    card.scrollIntoView({ block: "nearest", inline: "nearest" });
    window.scrollTo(scrollX, scrollY);
  }
}

function fillCard(card, entry, rank) {
  const { query, video_name: name, kind, status } = entry.record;
  const texts = {
    rank: formatCount(rank),
    query,
    // Cameras often give their files the same names, and then only the folder tells them apart.
    name: name.split(/[\\/]/).slice(-2).join("/"),
    times: entry.span ? formatSpan(entry.span) : WITHOUT_SPAN[kind],
    score: entry.scoreLabel,
    badge: entry.stateLabel,
  };
  for (const [part, text] of Object.entries(texts)) {
    setText(card.querySelector(`.${part}`), text);
  }

  card.title = name;
  card.dataset.status = status;
  card.querySelector(".badge").className = `badge ${entry.state}`;
}
