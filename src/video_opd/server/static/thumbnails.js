// Loads thumbnails when they come into view, and only a few at a time.
//
// A browser opens just six connections to a server. If slow pictures took them all, a decision
// would have to wait to be saved.

const MAX_LOADING = 2;

const urls = new WeakMap();
const waiting = new Set();
let loadingCount = 0;

const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    if (isIntersecting && !target.classList.contains("loaded")) {
      waiting.add(target);
    } else {
      waiting.delete(target);
    }
  }
  loadWaiting();
});

/** Have an <img> show this picture once it is in view. */
export function requestThumbnail(image, url) {
  urls.set(image, url);
  observer.observe(image);
}

/** Give up an <img> that has left the page. */
export function forgetThumbnail(image) {
  observer.unobserve(image);
  waiting.delete(image);
}

function loadWaiting() {
  for (const image of waiting) {
    if (loadingCount >= MAX_LOADING) {
      return;
    }
    waiting.delete(image);
    load(image);
  }
}

async function load(image) {
  loadingCount += 1;
  image.src = urls.get(image);
  try {
    await image.decode();
    image.classList.add("loaded");
  } catch {
    // The card stays grey, and the player says why.
  }

  loadingCount -= 1;
  loadWaiting();
}
