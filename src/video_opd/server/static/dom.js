// Small helpers for the page's elements. Text only ever goes into `textContent`.

const MESSAGE_MS = 3000;
const PROBLEM_MS = 10000;

let messageTimer;

export function byId(id) {
  return document.getElementById(id);
}

/** Set an element's text. Unchanged text is left alone, so that a selection in it stays. */
export function setText(element, text) {
  if (element.textContent !== text) {
    element.textContent = text;
  }
}

/** Show an element with this text, or hide it if there is none. */
export function showText(element, text) {
  setText(element, text ?? "");
  element.hidden = !text;
}

/** Say for a moment what has just happened. */
export function tell(text, { isProblem = false } = {}) {
  const message = byId("message");
  message.textContent = text;
  message.classList.toggle("bad", isProblem);

  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => message.replaceChildren(), isProblem ? PROBLEM_MS : MESSAGE_MS);
}
