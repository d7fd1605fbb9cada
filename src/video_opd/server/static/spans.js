// A span is [start, end], in seconds from the video's start.

const MIN_SECONDS = 0.1;
const NEW_SECONDS = 2;

export function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Return a time in whole milliseconds, which keeps noise such as 0.1 + 0.2 out of the labels. */
function rounded(time) {
  return Math.round(time * 1000) / 1000;
}

/** Return a time that was pointed at, without the digits that nobody has meant. */
export function toHundredths(time) {
  return Math.round(time * 100) / 100;
}

/** Return the span with its "start" or "end" moved. That stops at the other edge and the limits. */
export function withEdgeMoved([start, end], edge, time, [earliest, latest]) {
  if (edge === "start") {
    return [rounded(Math.max(earliest, Math.min(time, end - MIN_SECONDS))), end];
  }
  return [start, rounded(Math.min(latest, Math.max(time, start + MIN_SECONDS)))];
}

/** Return a short span that has its "start" or "end" at this time, as far as the limits allow. */
export function spanFrom(edge, time, [earliest, latest]) {
  if (edge === "start") {
    const start = clamp(time, earliest, Math.max(earliest, latest - MIN_SECONDS));
    return [rounded(start), rounded(Math.min(start + NEW_SECONDS, latest))];
  }
  const end = clamp(time, earliest + MIN_SECONDS, latest);
  return [rounded(Math.max(end - NEW_SECONDS, earliest)), rounded(end)];
}

export function edgeOf([start, end], edge) {
  return edge === "start" ? start : end;
}
