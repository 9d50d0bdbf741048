// The controls of the interactive plot: menus, legend, row search, and the selected row's table.
const MAX_MATCHES = 8;
const MAX_ROW_VALUES = 50;

function createElement(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function addOptionGroups(select, groups) {
  for (const [label, options] of Object.entries(groups)) {
    if (!options.length) continue;
    select.appendChild(createElement("optgroup", "", { label })).append(...options);
  }
}

function initializeMenus() {
  const buildAxisOptions = (predicate) =>
    axes.filter(predicate).map((axis) => new Option(axis.title, axes.indexOf(axis)));
  for (const axisName of ["x", "y"]) {
    const select = getElement(axisName);
    addOptionGroups(select, {
      Kept: buildAxisOptions(({ family, spare }) => family && !spare),
      "Not kept": buildAxisOptions(({ spare }) => spare),
      Other: buildAxisOptions(({ family }) => !family),
    });
    select.value = axes.indexOf(view[axisName]);
    select.onchange = () => updateView({ [axisName]: axes[select.value], ranges: null });
  }
  const colour = getElement("colour");
  const options = colourVariables.map((variable, index) => new Option(variable.brief ?? variable.name, index));
  colour.add(new Option("nothing", -1));
  addOptionGroups(colour, {
    Labels: options.splice(0, labels.length),
    "Fitted columns": options.splice(0, columns.length),
    Other: options,
  });
  colour.value = colourVariables.indexOf(view.colourVariable);
  colour.onchange = () => updateView({ colourVariable: colourVariables[colour.value] });
  getElement("arrows").onchange = ({ target }) => updateView({ showsArrows: target.checked });
}

function createGroupButton(label, group, text) {
  const { colour, marker } = label.groups[group];
  const button = createElement("button", "", { type: "button" });
  button.append(createElement("span", SYMBOLS[marker][1], { ariaHidden: "true" }), createElement("bdi", text));
  button.firstChild.style.color = colour;
  button.setAttribute("aria-pressed", !view.hiddenGroups.get(label)?.has(group));
  button.onclick = () => {
    const groups = view.hiddenGroups.get(label) ?? new Set();
    if (!groups.delete(group)) groups.add(group);
    view.hiddenGroups.set(label, groups);
    const index = [...getElement("legend").children].indexOf(button);
    updateView({});
    getElement("legend").children[index]?.focus();
  };
  return button;
}

// Hidden groups of other labels stay in the legend, so that they can be shown again.
function showLegend() {
  const { colourVariable } = view;
  const groupButtons = (colourVariable?.groups ?? []).map(({ name }, group) =>
    createGroupButton(colourVariable, group, name));
  const hiddenGroupButtons = [...view.hiddenGroups]
    .filter(([label]) => label !== colourVariable)
    .flatMap(([label, groups]) =>
      [...groups].map((group) => createGroupButton(label, group, `${label.brief}: ${label.groups[group].name}`)));
  const outlierCount = data.unusual.length;
  const outlierText =
    outlierCount > MAX_OUTLIER_MARKERS ? `○ the ${MAX_OUTLIER_MARKERS} most unusual` : "○ unusual row";
  getElement("legend").replaceChildren(
    ...groupButtons,
    ...hiddenGroupButtons,
    ...(outlierCount ? [createElement("span", outlierText, { className: "outlier-key" })] : []),
  );
}

// Returns a row's values: suspect ones first, then by distance outside the column's typical range.
function rankRowValues(row) {
  const suspectColumns = data.blamed[row] ?? [];
  return columns
    .map(({ title, values, usual: [low, median, high] }, index) => {
      const value = values[row];
      const tail = value === null || (value >= low && value <= high) ? "" : value > high ? "high" : "low";
      const distance = tail ? Math.abs(value - median) / (high - low || Number.MIN_VALUE) : 0;
      return { title, value, low, median, high, tail, distance, isSuspect: suspectColumns.includes(index) };
    })
    .sort((a, b) => b.isSuspect - a.isSuspect || b.distance - a.distance);
}

function showRow() {
  const row = view.selectedRow;
  getElement("row").hidden = row === null;
  if (row === null) return;
  getElement("row-name").textContent = names[row] + (outliers.has(row) ? " (unusual)" : "");
  const details = labels.map((label) => `${label.brief}: ${formatValue(label, row)}`);
  if (columns.length > MAX_ROW_VALUES) details.push(`These are its ${MAX_ROW_VALUES} least usual values.`);
  getElement("row-labels").textContent = details.join(" · ");
  getElement("row-cells").replaceChildren(...rankRowValues(row).slice(0, MAX_ROW_VALUES).map((entry) => {
    const tableRow = createElement("tr");
    tableRow.append(
      createElement("th", entry.title, { scope: "row" }),
      createElement("td", formatNumber(entry.value), { className: `${entry.tail} ${entry.isSuspect ? "alarm" : ""}` }),
      createElement("td", formatNumber(entry.median)),
      createElement("td", `${formatNumber(entry.low)} to ${formatNumber(entry.high)}`),
    );
    return tableRow;
  }));
}

function updateView(changes) {
  Object.assign(view, changes);
  getElement("arrows").disabled = !hasComparableAxes();
  showLegend();
  showRow();
  return drawPlot();
}

// Selects a row, or none for null. The zoom is reset if the row is out of view.
function highlightRow(row) {
  const isInView = row === null || (view.ranges ?? []).every((range, dimension) => {
    const value = [view.x, view.y][dimension].values[row];
    return value >= range[0] && value <= range[1];
  });
  updateView({ selectedRow: row, ranges: isInView ? view.ranges : null });
}

// The search ignores case and accents. Matches rank by: exact name, last word (such as a line
// number), prefix, substring.
const normalizeText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();
const normalizedNames = names.map(normalizeText);

function searchRows() {
  const input = getElement("search").value;
  const query = normalizeText(input);
  const rank = (row) => {
    const name = normalizedNames[row];
    return [names[row] === input, name === query, name.endsWith(` ${query}`), name.startsWith(query), true].indexOf(true);
  };
  const rows = [...names.keys()].filter((row) => query && normalizedNames[row].includes(query));
  rows.sort((a, b) => rank(a) - rank(b));
  const buttons = rows.slice(0, MAX_MATCHES).map((row) =>
    createElement("button", names[row], { type: "button", onclick: () => highlightRow(row) }));
  const formatCount = (items) => items.length.toLocaleString("en");
  const matches = getElement("matches");
  if (rows.length > 1) matches.replaceChildren(`${formatCount(rows)} rows match: `, ...buttons);
  else if (query && !rows.length) matches.textContent = `None of the ${formatCount(names)} rows here has that name.`;
  else matches.replaceChildren();
  highlightRow(rows[0] ?? null);
}

function selectRow(row) {
  getElement("search").value = names[row];
  getElement("matches").replaceChildren();
  highlightRow(row);
}

async function downloadPlot() {
  const dataUrl = await Plotly.toImage(buildFigure(true), { format: "svg", width: 800, height: 600 });
  downloadFile("rows.svg", decodeURIComponent(dataUrl.slice(dataUrl.indexOf(",") + 1)), "image/svg+xml");
}

function downloadRows() {
  const variables = [...labels, ...axes];
  const getValue = ({ values, levels }, row) => (levels ? levels[values[row]] : values[row]);
  const lines = names.map((name, row) => [name, ...variables.map((variable) => getValue(variable, row))]);
  downloadCsv("rows", [["row", ...variables.map(({ name, title }) => name ?? title)], ...lines]);
}

getElement("explorer").hidden = false;
getElement("controls").onsubmit = (event) => event.preventDefault();
getElement("search").oninput = searchRows;
getElement("plot-svg").onclick = downloadPlot;
getElement("rows-csv").onclick = downloadRows;
for (const link of document.querySelectorAll("[data-row]")) link.onclick = () => selectRow(Number(link.dataset.row));
initializeMenus();
updateView({}).then(() => {
  addZoomListeners();
  new ResizeObserver(() => Plotly.Plots.resize(plot)).observe(plot);
  plot.on("plotly_click", (event) => selectRow(event.points[0].customdata));
});
