// The data model of the interactive plot: text, colors, coordinates, downsampling and selection.
//
// `content` is written by builder.py. Each column has a `name`, a `role` (field, trust or axis),
// its distinct `texts`, and `codes`, which index each row's text and are null if all texts are
// distinct. `formulas` lists the texts that a spreadsheet would evaluate. A column that can color
// the plot has either a value `range` or a `legend` of categories.

const content = JSON.parse(document.getElementById("content").textContent);
const allRows = Int32Array.from({ length: content.rowCount }, (_, row) => row);
const fields = content.columns.filter((column) => column.role !== "axis");
// Grid cells per axis outside the viewport. More improve the preview in a drag, but draw slower.
const OFFSCREEN_GRID_SIZE = 100;

const getCode = (column, row) => (column.codes ? column.codes[row] : row);
const getText = (column, row) => column.texts[getCode(column, row)];

function parseNumbers(column) {
  const numbers = column.texts.map((text) => (text.trim() ? Number(text) : NaN));
  return new Float64Array(allRows).map((row) => numbers[getCode(column, row)]);
}

/** Return one number in (0, 1) per row from a Lehmer generator, so rendering is deterministic. */
function generateUniforms(seed) {
  let state = seed;
  return new Float64Array(content.rowCount).map(() => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647;
  });
}

/** Center the points and scale the longer side to 1. Also return half the extent of each axis. */
function normalizeCoordinates() {
  const axes = content.columns.filter((column) => column.role === "axis").map(parseNumbers);
  const minima = axes.map((values) => values.reduce((a, b) => Math.min(a, b)));
  const extents = axes.map((values, j) => values.reduce((a, b) => Math.max(a, b)) - minima[j]);
  const scale = Math.max(...extents) || 1;
  const [xs, ys] = axes.map((values, j) =>
    values.map((value) => (value - minima[j] - extents[j] / 2) / scale),
  );
  return {
    xs,
    ys: ys ?? generateUniforms(987654321).map((uniform) => 0.3 * (uniform - 0.5)),
    halfExtents: [extents[0] / scale / 2, ys ? extents[1] / scale / 2 : 0.15],
  };
}

const { xs, ys, halfExtents } = normalizeCoordinates();
const exponentials = generateUniforms(123456789).map((uniform) => -Math.log(uniform));

/** Return each row's index into `colors`, and its z-buffer depth as in downsampling.py. */
function computeColoring(column) {
  if (!column) {
    const codes = new Uint8Array(content.rowCount);
    return { colors: [content.defaultColor], codes, depths: exponentials };
  }
  if (column.legend) {
    const { colors, codes } = column.legend;
    const counts = colors.map(() => 0);
    for (const code of codes) counts[code]++;
    const depths = exponentials.map((depth, row) => depth * counts[codes[row]]);
    return { colors, codes, counts, depths };
  }
  const [low, high] = column.range;
  const maxCode = content.colormap.length - 1;
  const quantizeValue = (value) =>
    Math.round(maxCode * (high > low ? (value - low) / (high - low) : 0.5));
  const codes = parseNumbers(column).map((value) =>
    isFinite(value) ? quantizeValue(value) : maxCode + 1,
  );
  return { colors: [...content.colormap, content.missingColor], codes, depths: exponentials };
}

/**
 * Return the row of minimum depth in each grid cell, ordered back to front. Outside the viewport
 * the grid is coarse: it gives a preview during a drag, after which the rows are selected again.
 */
function selectVisibleRows(rows, depths, { left, right, bottom, top }, gridWidth, gridHeight) {
  const viewportCellCount = gridWidth * gridHeight;
  const frontRows = new Int32Array(viewportCellCount + (OFFSCREEN_GRID_SIZE + 1) ** 2).fill(-1);
  const getCoarseIndex = (value) => Math.round((value + 0.5) * OFFSCREEN_GRID_SIZE);
  const getOffscreenCell = (row) =>
    getCoarseIndex(xs[row]) * (OFFSCREEN_GRID_SIZE + 1) + getCoarseIndex(ys[row]);
  for (const row of rows) {
    const i = Math.floor(((xs[row] - left) / (right - left)) * gridWidth);
    const j = Math.floor(((ys[row] - bottom) / (top - bottom)) * gridHeight);
    const cell =
      i >= 0 && i < gridWidth && j >= 0 && j < gridHeight
        ? i * gridHeight + j
        : viewportCellCount + getOffscreenCell(row);
    if (frontRows[cell] < 0 || depths[row] < depths[frontRows[cell]]) frontRows[cell] = row;
  }
  return frontRows.filter((row) => row >= 0).sort((a, b) => depths[b] - depths[a]);
}

/** Return the element of `rows` nearest to (x, y), or null if none is within `radius`. */
function findNearestRow(rows, x, y, radius) {
  let [nearestRow, minSquaredDistance] = [null, radius ** 2];
  for (const row of rows) {
    const squaredDistance = (xs[row] - x) ** 2 + (ys[row] - y) ** 2;
    if (squaredDistance <= minSquaredDistance) {
      [nearestRow, minSquaredDistance] = [row, squaredDistance];
    }
  }
  return nearestRow;
}

/** Return the rows with a text that contains `query`, ignoring case, or a number equal to it. */
function searchRows(query, columns) {
  const lowercaseQuery = query.toLowerCase();
  const matches = columns.map((column) =>
    column.texts.map((text) =>
      column.isNumeric
        ? text === query || (text !== "" && query.includes(".") && Number(text) === Number(query))
        : text.toLowerCase().includes(lowercaseQuery),
    ),
  );
  return allRows.filter((row) => columns.some((column, j) => matches[j][getCode(column, row)]));
}

/** Return the rows inside a polygon, by ray casting with the even-odd rule. */
function findRowsInPolygon(vertices) {
  const [x, y] = [vertices.map((vertex) => vertex.x), vertices.map((vertex) => vertex.y)];
  return allRows.filter((row) => {
    let isInside = false;
    for (let i = 0, j = x.length - 1; i < x.length; j = i++) {
      if (y[i] > ys[row] === y[j] > ys[row]) continue;
      if (xs[row] < x[i] + ((x[j] - x[i]) * (ys[row] - y[i])) / (y[j] - y[i])) isInside = !isInside;
    }
    return isInside;
  });
}

/** Return CSV with an apostrophe before formulas, and a byte-order mark so Excel detects UTF-8. */
function formatCsv(rows) {
  const quoteField = (text, isFormula) => `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const formatters = content.columns.map((column) => {
    const formulas = new Set(column.formulas);
    return (row) => {
      const text = getText(column, row);
      return column.isNumeric ? text : quoteField(text, formulas.has(text));
    };
  });
  const names = content.columns.map((column) => quoteField(column.name, column.nameIsFormula));
  const lines = Array.from(rows, (row) => [row, ...formatters.map((format) => format(row))].join());
  return `\ufeff${[quoteField(content.indexName), ...names].join()}\n${lines.join("\n")}\n`;
}
