// The interactive score plot, as a function of `data` and `view`.
//
// explorer.py writes `data`. A row is an index into `names` and into each `values` array.
//   drawn, unusual  The plotted rows, and the outliers in decreasing order of distance.
//   blamed          For an outlier, the indices in `columns` of its suspect values.
//   axes            The selectable axes. A component has `family` ("PC" or "RC"), `spare` (it was not
//                   retained), and `arrows`: its loading on each column named in `data.arrows`.
//   labels          The columns that were not fitted. `first` marks the initial colour. In a categorical
//                   one, `values` index `levels`, and `groupOfLevel` maps a level to an index in `groups`.
//   columns         The fitted columns. `usual` is [5th percentile, median, 95th percentile].
//   brief           The shortened `title` of a label or a column.
//   paint           The palette.
const data = JSON.parse(getElement("rows").textContent);
const { names, axes, labels, columns, paint: palette } = data;
const plot = getElement("scores");
const outliers = new Set(data.unusual);
const colourVariables = [...labels, ...columns, ...axes.filter(({ family }) => !family)];

const view = {
  x: axes[0],
  y: axes[1],
  colourVariable: labels.find(({ first }) => first),
  showsArrows: false,
  // The set of hidden groups of each label. It applies regardless of `colourVariable`.
  hiddenGroups: new Map(),
  // The x and y ranges after zooming, or null for automatic ranges.
  ranges: null,
  selectedRow: null,
};

// More outlier markers or arrows would obscure the points, and a longer tooltip would overflow the plot.
const MAX_OUTLIER_MARKERS = 30;
const MAX_ARROWS = 8;
const MAX_TOOLTIP_LABELS = 8;
// The Plotly symbol and the legend glyph of each matplotlib marker.
const SYMBOLS = {
  o: ["circle", "●"], "^": ["triangle-up", "▲"], s: ["square", "■"], D: ["diamond", "◆"],
  v: ["triangle-down", "▼"], P: ["cross", "✚"], X: ["x", "✖\ufe0e"],
  "<": ["triangle-left", "◀\ufe0e"], ">": ["triangle-right", "▶\ufe0e"],
};
const isTouchScreen = matchMedia("(pointer: coarse)").matches;
const markerSize = Math.max(4, Math.min(10, 60 / data.drawn.length ** 0.33));

// Plotly interprets tags, entities, LaTeX and templates in text.
const escapeText = (text) => text.replace(/[&<>$%]/g, (character) => `&#${character.charCodeAt(0)};`);
const wrapText = (text) => (text.match(/.{1,40}(?=\s|$)|.{1,40}/gu) ?? []).map(escapeText).join("<br>");
const formatNumber = (value) => (value === null ? "missing" : String(value).replace(/^-/, "−"));
const formatValue = ({ values, levels }, row) => (levels ? levels[values[row]] : formatNumber(values[row]));
const getGroupIndex = ({ values, groupOfLevel }, row) => groupOfLevel[values[row]];
const isVisible = (row) => [...view.hiddenGroups].every(([label, groups]) => !groups.has(getGroupIndex(label, row)));
const hasComparableAxes = () => Boolean(view.x.family) && view.x.family === view.y.family;

function formatTooltip(row) {
  const variables = new Set([view.colourVariable, ...labels.slice(0, MAX_TOOLTIP_LABELS), view.x, view.y]);
  variables.delete(undefined);
  const lines = [...variables].map((variable) =>
    wrapText(`${variable.name ?? variable.title}: ${formatValue(variable, row)}`));
  return [`<b>${wrapText(names[row])}</b>${outliers.has(row) ? " (unusual)" : ""}`, ...lines].join("<br>");
}

function buildTrace(rows, marker, options) {
  return {
    type: "scatter",
    mode: "markers",
    x: rows.map((row) => view.x.values[row]),
    y: rows.map((row) => view.y.values[row]),
    customdata: rows,
    hovertext: rows.map(formatTooltip),
    hoverinfo: "text",
    marker: { size: markerSize, opacity: data.drawn.length > 500 ? 0.7 : 0.9, ...marker },
    showlegend: false,
    ...options,
  };
}

function buildColouredTraces(rows) {
  const { colourVariable } = view;
  if (!colourVariable) return [buildTrace(rows, { color: palette.plain })];
  if (colourVariable.groups) {
    // Larger groups are drawn first, so that they do not cover smaller ones.
    return colourVariable.groups
      .map(({ name, colour, marker }, group) => buildTrace(
        rows.filter((row) => getGroupIndex(colourVariable, row) === group),
        { color: colour, symbol: SYMBOLS[marker][0], size: markerSize * ("^v<>".includes(marker) ? 1.25 : 1) },
        { name: escapeText(name), showlegend: true, legendrank: group },
      ))
      .sort((a, b) => b.x.length - a.x.length);
  }
  const { values } = colourVariable;
  const observed = rows.filter((row) => values[row] !== null);
  const title = { text: escapeText(colourVariable.brief ?? colourVariable.name), side: "right" };
  const colorbar = { title, thickness: 10, outlinewidth: 0, xpad: 2 };
  return [
    buildTrace(rows.filter((row) => values[row] === null), { color: palette.missing }),
    buildTrace(observed, { color: observed.map((row) => values[row]), colorscale: "Viridis", colorbar }),
  ];
}

function buildHighlightTraces() {
  const outlierTrace = buildTrace(
    data.unusual.slice(0, MAX_OUTLIER_MARKERS).filter(isVisible),
    { symbol: "circle-open", size: markerSize + 6, color: palette.alarm },
    { name: "unusual row", showlegend: true, hoverinfo: "skip" },
  );
  const selectionTrace = buildTrace(
    view.selectedRow === null ? [] : [view.selectedRow],
    { symbol: "circle-open-dot", size: markerSize + 12, color: "black", opacity: 1, line: { width: 2.5 } },
    { name: "found" },
  );
  return [outlierTrace, selectionTrace];
}

// Returns the longest loading vectors, scaled by one factor to the 97th percentile of the points' radii.
function computeArrowTips() {
  if (!view.showsArrows || !hasComparableAxes()) return [];
  const { x, y } = view;
  const distances = data.drawn.map((row) => Math.hypot(x.values[row], y.values[row])).sort((a, b) => a - b);
  const tips = data.arrows
    .map((name, index) => ({
      name, x: x.arrows[index], y: y.arrows[index], length: Math.hypot(x.arrows[index], y.arrows[index]),
    }))
    .sort((a, b) => b.length - a.length)
    .slice(0, MAX_ARROWS);
  const scaleFactor = (0.8 * distances[Math.floor(0.97 * (distances.length - 1))]) / tips[0].length;
  return tips.map((tip) => ({ name: tip.name, x: tip.x * scaleFactor, y: tip.y * scaleFactor }));
}

// Adds `labelY` to each tip. In order of |y|, each label moves outward until it overlaps no earlier one.
function placeArrowLabels(tips) {
  const [low, high] = view.ranges?.[1] ?? computeExtent(view.y);
  const [left, right] = view.ranges?.[0] ?? computeExtent(view.x);
  const unitsPerPixel = Math.max(
    (high - low) / (plot.clientHeight - 70),
    (right - left) / (plot.clientWidth - 70),
  );
  const placed = [];
  for (const tip of tips.sort((a, b) => Math.abs(a.y) - Math.abs(b.y))) {
    const step = (tip.y < 0 ? -1 : 1) * unitsPerPixel;
    let labelY = tip.y + 9 * step;
    const overlaps = (other) => Math.abs(other.labelY - labelY) < 14 * unitsPerPixel
      && Math.abs(other.x - tip.x) < 3.6 * (other.name.length + tip.name.length) * unitsPerPixel;
    while (placed.some(overlaps)) labelY += 3 * step;
    placed.push({ ...tip, labelY });
  }
  return placed;
}

function computeExtent({ values }) {
  const plotted = data.drawn.map((row) => values[row]);
  return [1.1 * Math.min(...plotted), 1.1 * Math.max(...plotted)];
}

function buildAnnotations() {
  const annotations = placeArrowLabels(computeArrowTips()).flatMap(({ name, x, y, labelY }) => [
    { x, y, ax: 0, ay: 0, axref: "x", ayref: "y", text: "", arrowhead: 2, arrowwidth: 1.2, arrowcolor: palette.ink },
    {
      x, y: labelY, text: escapeText(name), showarrow: false, font: { color: palette.ink, size: 12 },
      bgcolor: "#ffffffa0", borderpad: 0, name: "arrow",
    },
  ]);
  if (view.selectedRow === null) return annotations;
  const [x, y] = [view.x, view.y].map(({ values }) => values[view.selectedRow]);
  const text = `<b>${wrapText(names[view.selectedRow].slice(0, 80))}</b>`;
  return [...annotations, { x, y, text, showarrow: false, yanchor: "bottom", yshift: markerSize + 4, bgcolor: "#ffffffd0" }];
}

// The page has an HTML legend with buttons, so Plotly's legend is shown only in an exported file.
function buildFigure(isExport = false) {
  const buildAxis = ({ title }, range) => ({
    title: { text: escapeText(title), standoff: 6 },
    gridcolor: "#eef0f3",
    zerolinecolor: palette.missing,
    automargin: true,
    ...(range ? { range: [...range], autorange: false } : { autorange: true }),
  });
  return {
    data: [...buildColouredTraces(data.drawn.filter(isVisible)), ...buildHighlightTraces()],
    layout: {
      xaxis: buildAxis(view.x, view.ranges?.[0]),
      yaxis: { ...buildAxis(view.y, view.ranges?.[1]), scaleanchor: hasComparableAxes() ? "x" : false },
      annotations: buildAnnotations(),
      showlegend: isExport,
      legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", itemsizing: "constant" },
      margin: { t: 8, r: 8, b: 52, l: 62 },
      font: { family: getComputedStyle(document.body).fontFamily, size: 13 },
      hoverlabel: { align: "left", bgcolor: "white", bordercolor: palette.missing, font: { color: "black" } },
      hovermode: "closest",
      // On a touch screen, one finger must scroll the page.
      dragmode: isTouchScreen ? false : "zoom",
    },
  };
}

function drawPlot() {
  const config = { displayModeBar: false, doubleClick: "autosize", showTips: false };
  return Plotly.react(plot, { ...buildFigure(), config });
}
