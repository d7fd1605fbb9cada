// Connects buttons and keys to commands. A command has the name of its button's id.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

const COMMAND_OF_KEY = {
  "/": "focus-search",
  "?": "help",
  j: "next",
  k: "previous",
  arrowdown: "next",
  arrowup: "previous",
  a: "accept",
  r: "reject",
  n: "add",
  u: "undo",
  t: "take-back",
  escape: "discard",
  q: "start-earlier",
  w: "start-later",
  s: "start-here",
  o: "end-earlier",
  p: "end-later",
  e: "end-here",
  " ": "play",
  l: "replay",
  arrowleft: "skip-back",
  arrowright: "skip-forward",
};

// A key that is held down must not decide moments that nobody has seen.
const ONCE_PER_PRESS = new Set(["accept", "reject", "add", "undo", "take-back", "play"]);

/** `commandOf` gives the function for a command's name, or nothing if it cannot run now. */
export function connectControls(names, commandOf) {
  const run = inTurn((name, event) => commandOf(name)?.(event));

  for (const name of names) {
    byId(name)?.addEventListener("click", (event) => {
      // After a real click, Space must go to the player, and not press that button again.
      if (event.detail > 0) {
        byId("list").focus({ preventScroll: true });
      }
      run(name, event);
    });
  }

  document.addEventListener("keydown", (event) => {
    const name = commandNameOf(event);
    if (!name) {
      return;
    }

    event.preventDefault();
    if (!(event.repeat && ONCE_PER_PRESS.has(name))) {
      run(name, event);
    }
  });

  for (const field of ["query", "new-query", "start", "end"]) {
    byId(field).addEventListener("keydown", leaveField);
  }
}

/**
 * Return a function that runs its calls one after another, so that a quick key acts on what the
 * key before it has brought up. Where a decision is not saved, the keys that wait are dropped.
 */
function inTurn(run) {
  const waiting = [];

  return async (...call) => {
    waiting.push(call);
    if (waiting.length > 1) {
      return;
    }

    try {
      while (waiting.length) {
        await run(...waiting[0]);
        waiting.shift();
      }
    } catch (error) {
      waiting.length = 0;
      if (!(error instanceof ApiError)) {
        throw error;
      }
    }
  };
}

/** Return the command that a key stands for, unless the key is meant for something else. */
function commandNameOf(event) {
  const key = latinKeyOf(event);
  const isTyping = event.target.matches("input:not([type=range])");
  const pressesButton = key === " " && event.target.matches("button");
  if (isTyping || pressesButton || event.defaultPrevented || byId("keys").open) {
    return undefined;
  }

  if (event.ctrlKey || event.metaKey) {
    return key === "z" && !event.shiftKey ? "undo" : undefined;
  }
  return event.altKey ? undefined : COMMAND_OF_KEY[key];
}

/** Return the key's name. On a keyboard for another script, a letter goes by its place. */
function latinKeyOf({ key, code }) {
  const isOtherScript = /^[^\p{ASCII}]$/u.test(key) && code.startsWith("Key");
  return (isOtherScript ? code.at(-1) : key).toLowerCase();
}

/** Hand the keys back to the list once the person is done with a text field. */
function leaveField(event) {
  // In the search box, Enter is the form's business.
  const isDone = event.key === "Escape" || (event.key === "Enter" && !event.target.form);
  if (isDone && !event.isComposing) {
    event.preventDefault();
    byId("list").focus({ preventScroll: true });
  }
}
