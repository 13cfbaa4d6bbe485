// Text from the server is only ever assigned to textContent, so a name cannot become markup.

const POLL_INTERVAL_MS = 500;
const TIMING_LABELS = { queue: "in the queue", decode: "decoding", estimate: "estimation" };

let token = ""; // Never stored, and never part of a URL.
let isConnected = false;
let displayedId = "";
let pollTimer;
let pendingRefresh = Promise.resolve();

function getElement(id) {
  return document.getElementById(id);
}

function createElement(tag, properties, children = []) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Returns null for an empty response. An error has the HTTP status, unless the connection failed.
async function fetchJson(path, options = {}) {
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  const content = response.status === 204 ? null : await response.json();
  if (!response.ok) throw Object.assign(new Error(content.detail), { status: response.status });
  return content;
}

function formatNumber(value, decimals) {
  return Number(value.toFixed(decimals)).toFixed(decimals); // Rounding first drops the sign of -0.000.
}

function createPoseRow(pose, index) {
  const texts = [
    index + 1,
    pose.part,
    pose.verdict,
    pose.score.toFixed(2),
    ...pose.translation.map((meters) => formatNumber(1000 * meters, 1)),
    ...pose.rotation_vector.map((radians) => formatNumber(radians, 3)),
  ];
  const cells = texts.map((textContent) => createElement("td", { textContent }));
  return createElement("tr", { className: pose.accepted ? "accepted" : "rejected" }, cells);
}

function createOverlayFigure({ name, url }) {
  const image = createElement("img", { src: url, alt: `The poses drawn on ${name}` });
  return createElement("figure", {}, [image, createElement("figcaption", { textContent: name })]);
}

function createTimingItem([stage, seconds]) {
  return createElement("div", {}, [
    createElement("dd", { textContent: `${(1000 * seconds).toFixed(1)} ms` }),
    createElement("dt", { textContent: TIMING_LABELS[stage] }),
  ]);
}

function showResult({ id, time, overlays, poses, seconds }) {
  displayedId = id;
  const acceptedCount = poses.filter((pose) => pose.accepted).length;
  const counts = poses.length ? `${acceptedCount} accepted, ${poses.length - acceptedCount} rejected` : "No part found";
  getElement("summary").textContent = `${counts}, at ${new Date(1000 * time).toLocaleString()}.`;
  getElement("overlays").replaceChildren(...overlays.map(createOverlayFigure));
  getElement("timing").replaceChildren(...Object.entries(seconds).map(createTimingItem));
  getElement("poses").replaceChildren(...poses.map(createPoseRow));
  getElement("table").hidden = !poses.length;
  getElement("result").hidden = false;
}

async function connect() {
  const health = await fetchJson("health");
  document.title = `${health.model} - activepose`;
  getElement("model").textContent = health.model;
  getElement("status").textContent = `Parts: ${health.parts.join(", ")}`;
  getElement("login").hidden = true;
  getElement("content").hidden = false;
  isConnected = true;
}

async function refreshPage() {
  clearTimeout(pollTimer);
  try {
    if (!isConnected) await connect();
    // Each overlay takes the model's time, so a background tab requests none.
    const latest = document.hidden ? null : await fetchJson(`latest?known_id=${displayedId}`);
    if (latest) showResult(latest);
  } catch (error) {
    isConnected = false;
    if (error.status === 401) {
      getElement("status").textContent = token ? "The token is wrong." : "This server needs its token.";
      getElement("login").hidden = false;
      getElement("content").hidden = true;
      return;
    }
    getElement("status").textContent = error.status ? error.message : "The server does not answer. Retrying.";
  }
  pollTimer = setTimeout(scheduleRefresh, POLL_INTERVAL_MS);
}

// Refreshes run one at a time, so an older result never replaces a newer one.
function scheduleRefresh() {
  pendingRefresh = pendingRefresh.then(refreshPage);
  return pendingRefresh;
}

async function submitUpload(event) {
  event.preventDefault();
  const button = event.target.querySelector("button");
  const body = new FormData();
  for (const [name, value] of new FormData(event.target)) {
    if (value instanceof File ? value.name : value) body.append(name, value);
  }
  button.disabled = true;
  getElement("error").hidden = true;
  try {
    await fetchJson("estimate", { method: "POST", body });
    await scheduleRefresh();
  } catch (error) {
    const connectionMessage = "The upload failed. Check that the server runs, and select any changed file again.";
    getElement("error").textContent = error.status ? error.message : connectionMessage;
    getElement("error").hidden = false;
  }
  button.disabled = false;
}

function submitToken(event) {
  event.preventDefault();
  token = getElement("token").value.trim();
  event.target.reset();
  scheduleRefresh();
}

getElement("upload").addEventListener("submit", submitUpload);
getElement("login").addEventListener("submit", submitToken);
scheduleRefresh();
