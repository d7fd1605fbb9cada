// Keeps asking the server how it is, and shows that around the page.

import * as api from "./api.js";
import { byId, setText, showText } from "./dom.js";
import { formatCount } from "./format.js";

const POLL_MS = 1500;

export class ServerStatus {
  /** The server's last answer, or null until there is one. */
  latest = null;

  #isConnected = false;
  #onConnect;

  /** `onConnect` is called when the server first answers, and each time that it is back. */
  constructor(onConnect) {
    this.#onConnect = onConnect;
  }

  async watch() {
    const status = await api.get("status").catch((error) => {
      showText(byId("offline"), error.message);
      byId("loading").hidden = true;
      return null;
    });
    setTimeout(() => this.watch(), POLL_MS);

    const wasConnected = this.#isConnected;
    this.#isConnected = Boolean(status);
    if (!status) {
      return;
    }

    // Another review has taken over the port, and what is listed does not belong to it.
    if (this.latest && this.latest.saved_file !== status.saved_file) {
      location.reload();
      return;
    }

    this.latest = status;
    this.#draw();
    if (!wasConnected) {
      this.checkVideos();
      this.#onConnect();
    }
  }

  showCounts(counts) {
    this.latest.counts = counts;
    this.#drawCounts();
  }

  /** Warn if videos have changed since they were indexed. The server looks at every file. */
  async checkVideos() {
    let changes = {};
    if (this.#isConnected && this.latest.search !== "off") {
      changes = await api.get("changes").catch((error) => ({ message: error.message }));
    }
    showText(byId("changes"), changes.message);
  }

  #draw() {
    const status = this.latest;
    byId("offline").hidden = true;
    byId("loading").hidden = status.search !== "loading";

    byId("search-form").hidden = status.search === "off";
    byId("view-search").hidden = status.search === "off";
    byId("view-pending").hidden = !status.has_labels;
    setText(byId("view-all"), status.has_labels ? "All" : "Decided");

    setText(byId("saved-file"), status.saved_file);
    setText(byId("train-command"), status.train_command);
    this.#drawCounts();
  }

  #drawCounts() {
    const { pending, accepted, rejected } = this.latest.counts;
    const parts = [`${formatCount(accepted)} accepted`, `${formatCount(rejected)} rejected`];
    if (this.latest.has_labels) {
      parts.push(`${formatCount(pending)} left`);
    }
    setText(byId("counts"), parts.join(" · "));

    const decided = accepted + rejected;
    byId("progress").hidden = !this.latest.has_labels;
    byId("progress").max = decided + pending;
    byId("progress").value = decided;

    // A search's rejections alone are nothing to train on.
    const canTrain = this.latest.has_labels ? decided > 0 : accepted > 0;
    byId("next-step").hidden = !canTrain;
  }
}
