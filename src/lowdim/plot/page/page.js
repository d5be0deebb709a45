// The view and event handlers of the interactive plot. table.js precedes this file in the page.
//
// Plotly receives only coordinates and colors, because it parses text as markup. User-supplied text
// enters the DOM through `createElement`, as text nodes.

const getElement = (id) => document.getElementById(id);
const plot = getElement("plot");
const hasWebgl = Boolean(document.createElement("canvas").getContext("webgl"));
const MAX_LISTED_ROWS = 20; // In the side panel. More need scrolling; the download has all.
const HOVER_RADIUS_PX = 12; // Slightly above the largest marker. More would match distant markers.
// These two limits keep the tooltip from covering the plot. The download has the full text.
const MAX_TOOLTIP_FIELDS = 25;
const MAX_TOOLTIP_CHARACTERS = 300;
const TOOLTIP_OFFSET_PX = 12;
const DEBOUNCE_MS = 150; // Less reacts sooner, but redraws between keystrokes and scroll events.

const state = {
  coloring: null,
  selectedRows: null, // Row indices, or null if there is no selection.
  mode: "pan",
  drawnRows: [], // The rows of the colored markers, then those of the gray markers.
  pendingTaskCount: 0,
};

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const formatCount = (count) => count.toLocaleString("en");

/** Record that a task starts (1) or ends (-1). `aria-busy` is true while any is pending. */
function updatePendingTasks(change) {
  state.pendingTaskCount += change;
  plot.ariaBusy = String(state.pendingTaskCount > 0);
}

/** Return a function that runs `callback` once it has not been called for `DEBOUNCE_MS`. */
function debounce(callback) {
  let timer = null;
  return () => {
    if (timer === null) updatePendingTasks(1);
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      callback();
      updatePendingTasks(-1);
    }, DEBOUNCE_MS);
  };
}

// Plot area

/** Return a viewport centered on (x, y), with at least these half extents and equal axis scales. */
function createViewport(x, y, halfWidth, halfHeight) {
  const { clientWidth: width, clientHeight: height } = plot;
  const scale = Math.max(halfWidth / width, halfHeight / height) || 1 / width;
  const [dx, dy] = [scale * width, scale * height];
  return { left: x - dx, right: x + dx, bottom: y - dy, top: y + dy };
}

const getFullViewport = () => createViewport(0, 0, 1.08 * halfExtents[0], 1.08 * halfExtents[1]);

function getCurrentViewport() {
  const [[left, right], [bottom, top]] = [plot.layout.xaxis.range, plot.layout.yaxis.range];
  return { left, right, bottom, top };
}

/** Return the marker diameter in pixels, which decreases with the number of `rows` in view. */
function computeMarkerSize(rows, { left, right, bottom, top }) {
  let count = 0;
  for (const row of rows) {
    if (xs[row] >= left && xs[row] <= right && ys[row] >= bottom && ys[row] <= top) count++;
  }
  return Math.min(Math.max(350 / Math.sqrt(count), 3), 10);
}

/** Draw the selected rows in color, over all rows in gray. Occluded markers are omitted. */
async function drawPlot(viewport = getCurrentViewport()) {
  updatePendingTasks(1);
  const { colors, codes, depths } = state.coloring;
  const coloredRows = state.selectedRows ?? allRows;
  const cellSize = hasWebgl ? 2 : 5; // Pixels. Without WebGL each marker is a slow SVG element.
  const gridShape = [plot.clientWidth, plot.clientHeight].map((size) => Math.ceil(size / cellSize));
  const grayRows = state.selectedRows ? allRows : [];
  const background = selectVisibleRows(grayRows, depths, viewport, ...gridShape);
  const foreground = selectVisibleRows(coloredRows, depths, viewport, ...gridShape);
  state.drawnRows = [foreground, background];
  const createTrace = (visibleRows, rows, color) => ({
    type: hasWebgl ? "scattergl" : "scatter",
    mode: "markers",
    x: new Float64Array(visibleRows).map((row) => xs[row]),
    y: new Float64Array(visibleRows).map((row) => ys[row]),
    marker: {
      color,
      size: Math.max(computeMarkerSize(rows, viewport), cellSize),
      line: { width: 0 },
    },
  });
  const markerColors = Array.from(foreground, (row) => colors[codes[row]]);
  await Plotly.react(
    plot,
    [
      createTrace(background, allRows, "#e4e6e8"),
      createTrace(foreground, coloredRows, markerColors),
    ],
    {
      xaxis: { visible: false, range: [viewport.left, viewport.right] },
      yaxis: { visible: false, range: [viewport.bottom, viewport.top], scaleanchor: "x" },
      margin: { l: 0, r: 0, t: 0, b: 0 },
      showlegend: false,
      hovermode: false,
      dragmode: state.mode === "pan" ? "pan" : false,
    },
    { displayModeBar: false, scrollZoom: true, doubleClick: false, responsive: true },
  );
  updatePendingTasks(-1);
}

function createTooltipRow(name, text) {
  const truncated =
    text.length > MAX_TOOLTIP_CHARACTERS ? `${text.slice(0, MAX_TOOLTIP_CHARACTERS)}…` : text;
  return createElement("tr", {}, createElement("th", {}, name), createElement("td", {}, truncated));
}

/** Return a CSS offset after the marker on one axis, or before it if the tooltip would overflow. */
function computeTooltipOffset(fraction, plotSize, tooltipSize) {
  const after = fraction * plotSize + TOOLTIP_OFFSET_PX;
  const before = fraction * plotSize - TOOLTIP_OFFSET_PX - tooltipSize;
  return `${Math.max(after + tooltipSize > plotSize ? before : after, 0)}px`;
}

function showTooltip(row) {
  // The field that sets the colors is always included.
  const visibleFields = fields.filter(
    (field, j) => j < MAX_TOOLTIP_FIELDS || field === state.coloring.column,
  );
  const tableRows = visibleFields.map((field) => createTooltipRow(field.name, getText(field, row)));
  const omittedCount = fields.length - visibleFields.length;
  if (omittedCount) {
    tableRows.push(createTooltipRow("…", `${formatCount(omittedCount)} more in the download`));
  }
  const tooltip = getElement("tooltip");
  tooltip.replaceChildren(createTooltipRow(content.indexName, String(row)), ...tableRows);
  Object.assign(tooltip.style, { left: 0, top: 0 });
  tooltip.hidden = false;
  const { left, right, bottom, top } = getCurrentViewport();
  const xFraction = (xs[row] - left) / (right - left);
  const yFraction = (top - ys[row]) / (top - bottom);
  Object.assign(tooltip.style, {
    left: computeTooltipOffset(xFraction, plot.clientWidth, tooltip.offsetWidth),
    top: computeTooltipOffset(yFraction, plot.clientHeight, tooltip.offsetHeight),
  });
}

const hideTooltip = () => (getElement("tooltip").hidden = true);

/** Return the position of a pointer event, and the size of one pixel, in plot coordinates. */
function getPointerPosition({ clientX, clientY }) {
  const [box, { left, right, top }] = [plot.getBoundingClientRect(), getCurrentViewport()];
  const pixelSize = (right - left) / box.width;
  const x = left + (clientX - box.left) * pixelSize;
  return { x, y: top - (clientY - box.top) * pixelSize, pixelSize };
}

/** Track a drag, then select the enclosed rows. Plotly's lasso redraws all markers at each move. */
function startLasso(startEvent) {
  const [vertices, outline, controller] = [[], getElement("outline"), new AbortController()];
  const addVertex = (event) => {
    const { x, y, pixelSize } = getPointerPosition(event);
    const previous = vertices.at(-1);
    if (previous && Math.hypot(x - previous.x, y - previous.y) < 3 * pixelSize) return;
    vertices.push({ x, y });
    const point = outline.ownerSVGElement.createSVGPoint();
    outline.points.appendItem(Object.assign(point, { x: event.clientX, y: event.clientY }));
  };
  const finishLasso = ({ type }) => {
    controller.abort();
    outline.points.clear();
    if (type === "pointerup" && vertices.length > 2) setSelection(findRowsInPolygon(vertices));
  };
  addVertex(startEvent);
  addEventListener("pointermove", addVertex, { signal: controller.signal });
  addEventListener("pointerup", finishLasso, { signal: controller.signal });
  addEventListener("pointercancel", finishLasso, { signal: controller.signal });
}

/** Show the tooltip of the marker nearest the pointer. Selected rows take precedence. */
function handleHover(event) {
  const { x, y, pixelSize } = getPointerPosition(event);
  for (const rows of event.buttons ? [] : state.drawnRows) {
    const row = findNearestRow(rows, x, y, HOVER_RADIUS_PX * pixelSize);
    if (row !== null) return showTooltip(row);
  }
  hideTooltip();
}

function setMode(mode) {
  state.mode = mode;
  for (const id of ["pan", "lasso"]) getElement(id).ariaPressed = String(id === mode);
  drawPlot();
}

// Side panel

function createListEntry(color, text, note, onclick) {
  const swatch = createElement("i", {});
  swatch.style.background = color;
  return createElement(
    "button",
    { className: "entry", title: text, onclick },
    swatch,
    createElement("span", {}, text),
    createElement("small", { className: "note" }, note),
  );
}

function createLegend({ column, colors, codes, counts }) {
  if (!column) return [];
  if (column.legend) {
    return column.legend.names.map((name, code) =>
      createListEntry(colors[code], name, formatCount(counts[code]), () =>
        setSelection(allRows.filter((row) => codes[row] === code)),
      ),
    );
  }
  const colorbar = createElement("div", { className: "colorbar" });
  colorbar.style.background = `linear-gradient(to right, ${content.colormap.join()})`;
  const suffixes = column.role === "trust" ? [" (unreliable)", " (reliable)"] : ["", ""];
  const limitLabels = column.range.map((limit, j) => {
    const rounded = Number.isInteger(limit) ? limit : Number(limit.toPrecision(4));
    return createElement("span", {}, `${rounded}${suffixes[j]}`);
  });
  return [colorbar, createElement("div", { className: "limits" }, ...limitLabels)];
}

/** Return entries for the first `MAX_LISTED_ROWS` of `rows`. Clicking one zooms to its row. */
function createSelectionList(rows) {
  const { colors, codes } = state.coloring;
  const entries = Array.from(rows.slice(0, MAX_LISTED_ROWS), (row) => {
    const texts = fields.slice(0, MAX_TOOLTIP_FIELDS).map((field) => getText(field, row));
    return createListEntry(colors[codes[row]], texts.join(" · "), String(row), async () => {
      await drawPlot(createViewport(xs[row], ys[row], 0.02, 0.02));
      showTooltip(row);
    });
  });
  const heading =
    rows.length > MAX_LISTED_ROWS ? `The first ${MAX_LISTED_ROWS} selected rows` : "Selected rows";
  return rows.length ? [createElement("p", {}, createElement("b", {}, heading)), ...entries] : [];
}

function renderPage(viewport) {
  const { selectedRows } = state;
  const total = `${formatCount(content.rowCount)} ${content.rowCount === 1 ? "row" : "rows"}`;
  getElement("count").textContent = selectedRows
    ? `${formatCount(selectedRows.length)} of ${total} selected`
    : total;
  getElement("clear").disabled = !selectedRows;
  getElement("download").disabled = selectedRows?.length === 0;
  getElement("selection").replaceChildren(...createSelectionList(selectedRows ?? []));
  hideTooltip();
  return drawPlot(viewport);
}

function updateColoring() {
  const column = fields[getElement("color").selectedIndex - 1];
  state.coloring = { column, ...computeColoring(column) };
  getElement("legend").replaceChildren(...createLegend(state.coloring));
}

/** Replace the selection with `rows`, and clear the search query. */
function setSelection(rows) {
  getElement("search").value = "";
  state.selectedRows = rows;
  renderPage();
}

function runSearch() {
  const query = getElement("search").value.trim();
  const column = fields[getElement("search-column").selectedIndex - 1];
  const columns = column ? [column] : fields.filter((field) => field.role === "field");
  state.selectedRows = query ? searchRows(query, columns) : null;
  renderPage();
}

function downloadCsv() {
  const file = new Blob([formatCsv(state.selectedRows ?? allRows)], { type: "text/csv" });
  const link = createElement("a", { href: URL.createObjectURL(file), download: "rows.csv" });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Initialization

for (const [id, defaultOption] of [["color", "None"], ["search-column", "All columns"]]) {
  const names = [defaultOption, ...fields.map((field) => field.name)];
  for (const name of names) getElement(id).append(createElement("option", {}, name));
}
getElement("color").selectedIndex = 1 + fields.findIndex((field) => field.name === content.color);
updateColoring();
await renderPage(getFullViewport());

const scheduleRedraw = debounce(() => drawPlot());
plot.on("plotly_relayout", () => {
  hideTooltip();
  scheduleRedraw();
});
plot.onpointermove = plot.onpointerup = handleHover;
plot.onmouseleave = hideTooltip;
plot.onpointerdown = (event) => {
  if (state.mode === "lasso" && event.button === 0) startLasso(event);
};
getElement("pan").onclick = () => setMode("pan");
getElement("lasso").onclick = () => setMode("lasso");
getElement("reset").onclick = () => renderPage(getFullViewport());
getElement("search").oninput = getElement("search-column").onchange = debounce(runSearch);
getElement("clear").onclick = () => setSelection(null);
getElement("download").onclick = downloadCsv;
getElement("color").onchange = () => {
  updateColoring();
  renderPage();
};
