// Fetches the same address again and changes only what differs, so that focus, selection,
// scrolling and half-filled forms stay as they are. Every view also works without this.
"use strict";

const SLOW_SECONDS = 10;
const RESUME_SECONDS = 2; // by when a proxy has usually told the ledger that its pause is over
const OUTCOME_SECONDS = 30; // the view's list of top-ups then says the same
const outcome = document.getElementById("outcome");
const warning = document.getElementById("stale");
let timer;
let outcomeTimer;
let isFetching = false;

function isSame(shown, fresh) {
  return shown.nodeName === fresh.nodeName && shown.dataset?.key === fresh.dataset?.key;
}

function updateAttributes(shown, fresh) {
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
}

function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  updateAttributes(shown, fresh);
  let next = shown.firstChild;
  for (const wanted of [...fresh.childNodes]) {
    let match = next;
    if (wanted.dataset?.key !== undefined) {
      while (match && !isSame(match, wanted)) match = match.nextSibling;
    }
    if (match && isSame(match, wanted)) {
      // What lies before the match is dropped, since moving a node would take its focus away.
      while (next !== match) next = drop(next);
      next = match.nextSibling;
      update(match, wanted);
    } else {
      shown.insertBefore(wanted, next);
    }
  }
  while (next) next = drop(next);
}

function drop(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

function markStale(why) {
  const text = `These figures are stale, as of ${clock().textContent}: ${why}`;
  if (warning.textContent !== text) warning.textContent = text;
  document.body.classList.add("stale");
}

function clock() {
  return document.querySelector("#clock time");
}

async function fetchAndUpdate() {
  const reply = await fetch(location.href, {
    headers: { Accept: "text/html" },
    signal: AbortSignal.timeout(600_000),
  });
  if (reply.status === 401) return markStale("you are signed out. Reload to sign in.");
  if (!reply.ok) return markStale(`the proxy answered ${reply.status}.`);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  document.title = page.title;
  for (const id of ["clock", "main"]) update(document.getElementById(id), page.getElementById(id));
  warning.textContent = "";
  document.body.classList.remove("stale");
}

async function refresh() {
  if (isFetching || document.hidden) return;
  clearTimeout(timer);
  isFetching = true;
  const startedMs = performance.now();
  const slowTimer = setTimeout(markStale, 1000 * SLOW_SECONDS, "the proxy is slow to answer.");
  try {
    await fetchAndUpdate();
  } catch {
    markStale("the proxy does not answer. Still trying.");
  }
  clearTimeout(slowTimer);
  isFetching = false;
  schedule(performance.now() - startedMs);
}

// A slow view is fetched less often, so that it does not keep a worker busy.
function schedule(tookMs) {
  const usualMs = 1000 * document.getElementById("clock").dataset.seconds;
  timer = setTimeout(refresh, Math.max(usualMs, Math.min(5 * tookMs, 30_000)));
}

// Sends a top-up without leaving the view, which goes on to show the run resume.
async function topUp(form) {
  const button = form.querySelector("button");
  button.disabled = true;
  clearTimeout(outcomeTimer);
  outcome.replaceChildren();
  let isDone = false;
  try {
    const reply = await fetch(form.action, {
      method: "POST",
      headers: { Accept: "text/html" },
      body: new URLSearchParams(new FormData(form)),
    });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    outcome.textContent = page.getElementById("message").textContent;
    isDone = reply.ok;
  } catch {
    outcome.textContent = "The proxy did not answer. Try again: a top-up is never made twice.";
  }
  outcome.className = isDone ? "good" : "bad";
  if (isDone) {
    form.elements.key.value = "";
    outcomeTimer = setTimeout(() => outcome.replaceChildren(), 1000 * OUTCOME_SECONDS);
  }
  button.disabled = false;
  setTimeout(refresh, 1000 * RESUME_SECONDS);
}

document.addEventListener("submit", (event) => {
  if (!event.target.matches(".top-up")) return;
  event.preventDefault();
  topUp(event.target);
});
document.addEventListener("visibilitychange", refresh);
schedule(0);
