// Zooming and panning with buttons, keys or a pinch gesture. Plotly handles the mouse.
const ZOOM_FACTOR = 1.5;
const getRanges = () => [plot.layout.xaxis.range, plot.layout.yaxis.range].map((range) => [...range]);

function setRanges(ranges) {
  if (!ranges) return Plotly.relayout(plot, { "xaxis.autorange": true, "yaxis.autorange": true });
  return Plotly.relayout(plot, { "xaxis.range": ranges[0], "yaxis.range": ranges[1] });
}

// Zooms by `factor`, and moves the point at `from` to `to`. Both are [x, y] fractions of the ranges.
function transformRanges(ranges, factor, from = [0.5, 0.5], to = from) {
  return ranges.map(([low, high], dimension) => {
    const width = (high - low) / factor;
    const start = low + from[dimension] * (high - low) - to[dimension] * width;
    return [start, start + width];
  });
}

// Returns the selected row's position as fractions of the ranges, or undefined if it is not in view.
function getZoomAnchor() {
  if (view.selectedRow === null) return undefined;
  const fractions = getRanges().map(([low, high], dimension) =>
    ([view.x, view.y][dimension].values[view.selectedRow] - low) / (high - low));
  return fractions.every((fraction) => fraction >= 0 && fraction <= 1) ? fractions : undefined;
}

const zoom = (factor) => setRanges(transformRanges(getRanges(), factor, getZoomAnchor()));
const pan = (right, up) => setRanges(transformRanges(getRanges(), 1, [0.5 + right / 8, 0.5 + up / 8], [0.5, 0.5]));
const KEY_ACTIONS = {
  "+": () => zoom(ZOOM_FACTOR), "=": () => zoom(ZOOM_FACTOR), "-": () => zoom(1 / ZOOM_FACTOR),
  0: () => setRanges(null),
  ArrowLeft: () => pan(-1, 0), ArrowRight: () => pan(1, 0), ArrowUp: () => pan(0, 1), ArrowDown: () => pan(0, -1),
};

function measurePinch([first, second]) {
  const box = plot.querySelector(".nsewdrag").getBoundingClientRect();
  return {
    distance: Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY) || 1,
    midpoint: [
      ((first.clientX + second.clientX) / 2 - box.left) / box.width,
      (box.bottom - (first.clientY + second.clientY) / 2) / box.height,
    ],
  };
}

function addZoomListeners() {
  plot.on("plotly_relayout", () => {
    view.ranges = plot.layout.xaxis.autorange && plot.layout.yaxis.autorange ? null : getRanges();
  });
  for (const button of document.querySelectorAll("[data-key]")) button.onclick = KEY_ACTIONS[button.dataset.key];
  plot.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in KEY_ACTIONS)) return;
    event.preventDefault();
    KEY_ACTIONS[event.key]();
  });

  let start = null;
  const handlePinch = (event) => {
    if (event.touches.length !== 2) return (start = null);
    if (event.cancelable) event.preventDefault();
    event.stopPropagation();
    const current = measurePinch(event.touches);
    start ??= { ...current, ranges: getRanges() };
    return setRanges(transformRanges(start.ranges, current.distance / start.distance, start.midpoint, current.midpoint));
  };
  for (const type of ["touchstart", "touchmove", "touchend", "touchcancel"]) {
    plot.addEventListener(type, handlePinch, { capture: true, passive: false });
  }
}
