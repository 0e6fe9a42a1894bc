// Stores the page's parts as the server sends them, and redraws those that changed. Names are inserted only as text nodes.

import { Plot, createSeries, createSteppedRange, drawWaterfall, getRadioColour, getThemeColour, interpolateColour } from "./plots.js";

const HISTORY_S = 30;
const HISTORY_LENGTH = 120;
const MESSAGE_TIMEOUT_S = 5;
const RECONNECT_MS = 200;
const MAX_MARKED_POINTS = 20;
const GAIN_RANGE_DB = [-20, 8];

const getElement = (id) => document.getElementById(id);
const plots = Object.fromEntries(["spectrum", "angles", "response", "sum", "curve"].map((id) => [id, new Plot(id)]));
const formatFixed = (value, digits, unit) => (value == null ? "–" : `${value.toFixed(digits)}${unit}`);

function createElement(tag, children, className = "", style = {}) {
  const node = Object.assign(document.createElement(tag), { className });
  Object.assign(node.style, style);
  node.append(...[children].flat());
  return node;
}

function showHeader({ title, status, bench, curve, skipped }) {
  document.title = getElement("title").textContent = title;
  getElement("level").textContent = bench?.level ?? "";
  const [accuracy, loss, nmse] = [curve.accuracy, curve.loss, curve.nmse_db].map((values) => values.at(-1));
  const figures = [createElement("span", status)];
  if (accuracy != null) figures.push(createElement("span", `Accuracy ${formatFixed(100 * accuracy, 1, "%")}`, "first"));
  else if (loss != null) figures.push(createElement("span", `Loss ${loss.toPrecision(4)}`, "first"));
  if (skipped) figures.push(createElement("span", "No sum: round skipped", "bad"));
  else if (nmse != null) figures.push(createElement("span", nmse <= -300 ? "No error" : `NMSE ${formatFixed(nmse, 1, " dB")}`, "second"));
  getElement("figures").replaceChildren(...figures);
}

function showRadios({ bench, radios, faults, lock }) {
  const truncationNote = bench.transmitters > bench.names.length ? `the first ${bench.names.length} of ${bench.transmitters}` : "";
  getElement("lock").textContent = lock ?? truncationNote;
  getElement("lock").className = lock === "Locked" ? "good" : "";
  const columns = [["SNR", (index) => formatFixed(radios?.snr_db[index], 0, " dB")]];
  if (bench.has_radios) {
    columns.push(["CFO", (index) => formatFixed(radios?.offset_hz[index], 0, " Hz")]);
    columns.push(["Angle", (index) => formatFixed(radios?.angle_error_deg[index], 1, "°")]);
  }
  const faultyIndices = new Set(faults.filter((fault) => fault.recent).flatMap((fault) => fault.radios));
  const count = `${faultyIndices.size} of ${bench.names.length} with a fault`;
  getElement("fault-count").textContent = bench.has_radios ? count : "";
  getElement("fault-count").className = faultyIndices.size ? "bad" : "";
  const indices = [...bench.names.keys()].sort((first, second) => faultyIndices.has(second) - faultyIndices.has(first));
  const rows = indices.map((index) => {
    const isFaulty = faultyIndices.has(index);
    const bullet = createElement("span", "● ", "", { color: getRadioColour(index) });
    const label = [bullet, bench.names[index], createElement("b", isFaulty ? " fault" : "", "bad")];
    const cells = [label, ...columns.map(([, formatValue]) => formatValue(index))];
    return createElement("tr", cells.map((cell) => createElement("td", cell)), isFaulty ? "faulty" : "");
  });
  const heading = createElement("tr", ["", ...columns.map(([name]) => name)].map((name) => createElement("th", name)));
  getElement("radios").replaceChildren(heading, ...rows);
}

function showFaults({ faults }) {
  const items = faults.map(({ summary, remedy, count, at_s, recent }) => {
    const timeLabel = new Date(1000 * at_s).toLocaleTimeString() + (count > 1 ? `, seen ${count} times` : "");
    const remedyElement = createElement("small", remedy ? `${remedy} (${timeLabel})` : timeLabel);
    return createElement("li", [createElement("p", summary), remedyElement], recent ? "recent" : "");
  });
  getElement("faults").replaceChildren(...(items.length ? items : [createElement("li", "None so far.")]));
}

function showSpectrumAndAngles({ spectrum, moments, bench }) {
  if (!moments.length) return;
  const latest = moments.at(-1);
  const levels = [createSeries(getThemeColour("muted"), { width: 1 }), createSeries(getThemeColour("first"))];
  plots.spectrum.show([spectrum.mhz, spectrum.peak_dbfs, latest.dbfs], levels, { y: { range: createSteppedRange(20) } });
  // The rows of other carriers stay blank, because the frequency axis above does not apply to them.
  const spectra = moments.map((moment) => (moment.carrier_hz === latest.carrier_hz ? moment.dbfs : null));
  drawWaterfall(getElement("waterfall"), spectra, HISTORY_LENGTH);
  // uPlot breaks a line at null, and continues it across undefined. A sounding holds the lock but measures no angle.
  const isSounding = (moment) => moment.locked && moment.angle_error_deg.every((angle) => angle == null);
  const rows = moments.map((moment) => (isSounding(moment) ? [] : moment.angle_error_deg));
  const angles = bench.names.map((_, index) => rows.map((row) => row[index]));
  plots.angles.show(
    [moments.map((moment) => moment.at_s - latest.at_s), ...angles],
    bench.names.map((_, index) => createSeries(getRadioColour(index), { spanGaps: false })),
    { x: { range: () => [-HISTORY_S, 0] }, y: { range: (_, low, high) => [0, Math.ceil(high) || 1] } },
  );
}

function showResponse({ response: { khz, dbfs } }) {
  plots.response.show([khz, ...dbfs], dbfs.map((_, index) => createSeries(getRadioColour(index))), { y: { range: createSteppedRange(10) } });
}

// The mirror state, the carrier and the antenna in which the SNRs and the channel response were measured.
function showMirrors({ bench, mask, receiver }) {
  const isOn = (bit) => mask != null && (mask >> bit) & 1;
  const indicators = Array.from({ length: bench.mirror_count }, (_, bit) => createElement("b", String(bit), isOn(bit) ? "on" : ""));
  const labels = [indicators.length ? `state ${mask ?? "–"}` : "", receiver].filter(Boolean);
  getElement("mirrors").replaceChildren(indicators.length ? "Mirrors" : "", ...indicators, createElement("span", labels.join(", ")));
}

function createGainTable(masks, { receiver, used, db }) {
  const [low, high] = GAIN_RANGE_DB;
  const rows = db.map((row, index) => {
    const cells = row.map((gain) => {
      const fraction = ((gain ?? low) - low) / (high - low);
      const style = { background: `rgb(${interpolateColour(fraction).join(" ")})`, color: getThemeColour(fraction > 0.6 ? "page" : "text") };
      return createElement("td", String(gain ?? "–"), "", style);
    });
    return createElement("tr", [createElement("th", String(index), "", { color: getRadioColour(index) }), ...cells]);
  });
  const heading = masks.map((mask, column) => createElement("th", String(mask), used[column] ? "used" : ""));
  const caption = receiver ? [createElement("caption", receiver)] : [];
  return createElement("table", [...caption, createElement("tr", [createElement("th", ""), ...heading]), ...rows]);
}

function showGains({ gains: { caption, masks, sounded, tables } }) {
  const count = sounded > masks.length ? `${masks.length} of ${sounded} states` : "";
  getElement("sounded").textContent = [caption, "relative dB", count].filter(Boolean).join(", ");
  getElement("gains").replaceChildren(...tables.map((table) => createGainTable(masks, table)));
  document.body.classList.toggle("several-receivers", tables.length > 1);
}

function showSum({ sum }) {
  const markerOptions = { paths: () => null, points: { show: true, size: 6, fill: getThemeColour("second") } };
  const data = [sum.true.map((_, index) => index), sum.true, sum.received];
  plots.sum.show(data, [createSeries(getThemeColour("first")), createSeries(getThemeColour("second"), markerOptions)]);
}

// A line needs two points, so a short curve has a marker at each.
function createCurveSeries(colourName, options) {
  const show = (plot, index) => plot.data[index].filter((value) => value != null).length <= MAX_MARKED_POINTS;
  return createSeries(getThemeColour(colourName), { ...options, points: { show, size: 3 + 2.5 * options.width, fill: getThemeColour(colourName) } });
}

function showCurve({ curve }) {
  const score = ["accuracy", "loss"].find((name) => curve[name].some((value) => value != null));
  getElement("curve-title").textContent = score ? "Learning curve" : "Error of the sums";
  getElement("score").textContent = { accuracy: "accuracy (%)", loss: "loss" }[score] ?? "";
  const data = [curve.round, curve.nmse_db.map((value) => (value > -300 ? value : null))];
  const series = [createCurveSeries("second", { scale: score ? "right" : "y", width: 1.2 })];
  if (score) {
    data.push(curve[score].map((value) => (score === "accuracy" && value != null ? 100 * value : value)));
    series.push(createCurveSeries("first", { width: 2.4 }));
  }
  const scales = { x: { range: (_, low, high) => [0, Math.max(high, 10)] }, [series[0].scale]: { range: createSteppedRange(10) } };
  plots.curve.show(data, series, scales, score ?? "none");
}

function showLayout({ bench, has_sums, lock }) {
  document.body.classList.toggle("not-streaming", ["Not streaming", "No data"].includes(lock));
  document.body.classList.toggle("no-radios", !bench.has_radios);
  document.body.classList.toggle("no-sums", !has_sums);
}

const createElementClearer = (...ids) => () => ids.forEach((id) => getElement(id).replaceChildren());

function clearGains() {
  createElementClearer("gains", "sounded")();
  document.body.classList.remove("several-receivers");
}

function clearSpectrumAndAngles() {
  plots.spectrum.clear();
  plots.angles.clear();
  getElement("waterfall").width = 0;
}

// A view is drawn when one of its parts changes, and cleared while the first of them is null.
const VIEWS = [
  { show: showLayout, partNames: ["bench", "has_sums", "lock"] },
  { show: showHeader, partNames: ["title", "status", "bench", "curve", "skipped"] },
  { show: showRadios, clear: createElementClearer("radios", "lock", "fault-count"), partNames: ["bench", "radios", "faults", "lock"] },
  { show: showFaults, partNames: ["faults"] },
  { show: showSpectrumAndAngles, clear: clearSpectrumAndAngles, partNames: ["spectrum", "moments"] },
  { show: showResponse, clear: () => plots.response.clear(), partNames: ["response"] },
  { show: showMirrors, clear: createElementClearer("mirrors"), partNames: ["bench", "mask", "receiver"] },
  { show: showGains, clear: clearGains, partNames: ["gains"] },
  { show: showSum, clear: () => plots.sum.clear(), partNames: ["sum"] },
  { show: showCurve, partNames: ["curve"] },
];
const LOCK_PARTS = { radios: null, mask: null, receiver: null, response: null };

let parts = { moments: [] };
let lastMessageMs = performance.now();
let hasTimedOut = false;
const changedNames = new Set();

function showNotice(text, ok = false) {
  Object.assign(getElement("notice"), { textContent: text, hidden: !text, className: ok ? "ok" : "" });
}

// A process that has exited or timed out cannot report that its lock is lost.
function getValidParts() {
  if (!parts.bench?.has_radios || !(parts.ending || hasTimedOut)) return parts;
  return { ...parts, ...LOCK_PARTS, lock: parts.ending ? "Not streaming" : "No data" };
}

// A tab that is hidden or slow gets no animation frames, and so skips intermediate updates.
function drawViews() {
  const validParts = getValidParts();
  const views = VIEWS.filter(({ partNames }) => partNames.some((name) => changedNames.has(name)));
  changedNames.clear();
  views.forEach(({ show, clear, partNames }) => (validParts[partNames[0]] == null ? clear?.() : show(validParts)));
}

function scheduleDraw(partNames) {
  if (!changedNames.size) requestAnimationFrame(drawViews);
  partNames.forEach((name) => changedNames.add(name));
}

function scheduleFullDraw() {
  scheduleDraw(VIEWS.flatMap((view) => view.partNames));
}

// The first message of a connection contains the whole page, and may come from another run on the same port.
function applyMessage(update, isFirst) {
  if (isFirst) parts = { moments: [] };
  parts = { ...parts, ...update, moments: [...parts.moments, ...update.moments].slice(-HISTORY_LENGTH) };
  if (isFirst || hasTimedOut || update.ending) scheduleFullDraw();
  else scheduleDraw(Object.keys(update));
  lastMessageMs = performance.now();
  hasTimedOut = false;
  showNotice(parts.ending ? `${parts.ending.text} The page shows its last update.` : "", parts.ending?.ok);
}

function connect() {
  const events = new EventSource("events");
  let isFirst = true;
  events.onopen = () => (isFirst = true);
  events.onmessage = ({ data }) => {
    applyMessage(JSON.parse(data), isFirst);
    isFirst = false;
  };
  // The browser reconnects by itself after most errors, but not after all.
  events.onerror = () => events.readyState === EventSource.CLOSED && setTimeout(connect, RECONNECT_MS);
}

connect();
setInterval(() => {
  const elapsedS = Math.round((performance.now() - lastMessageMs) / 1000);
  if (parts.ending || elapsedS < MESSAGE_TIMEOUT_S) return;
  if (!hasTimedOut) scheduleFullDraw();
  hasTimedOut = true;
  showNotice(`airsum has sent nothing for ${elapsedS} s. It has stopped, or it hangs.`);
}, 1000);
