// Times and counts as text.

/** Return a time such as 1:05.3, or 2:01:05.3 from an hour on. */
export function formatTime(time, decimals = 1) {
  // Rounding comes first, or 59.96 would be written as 0:60.0.
  const rounded = Number(time.toFixed(decimals));
  const hours = Math.floor(rounded / 3600);
  const minutes = Math.floor(rounded / 60) % 60;

  const padding = rounded % 60 < 10 ? "0" : "";
  const seconds = padding + (rounded % 60).toFixed(decimals);
  if (hours) {
    return `${hours}:${String(minutes).padStart(2, "0")}:${seconds}`;
  }
  return `${minutes}:${seconds}`;
}

export function formatSpan([start, end]) {
  return `${formatTime(start)} – ${formatTime(end)}`;
}

export function formatCount(count) {
  return count.toLocaleString("en");
}
