// Export of figures, tables and text from the page, and scroll hints for wide tables.
const getElement = (id) => document.getElementById(id);

function downloadFile(name, content, type) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([content], { type }));
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// Text that starts like a formula gets a leading apostrophe, so that a spreadsheet does not evaluate it.
function formatCsvCell(value) {
  if (typeof value !== "string") return String(value ?? "");
  const isFormula = /^\s*[=+\-@＝＋－＠]./su.test(value) && !Number.isFinite(Number(value));
  const text = isFormula ? `'${value}` : value;
  return /[",;\t\r\n]|^ | $/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// Without the byte order mark, Excel decodes the file with the local code page.
function downloadCsv(name, rows) {
  const lines = rows.map((row) => `${row.map(formatCsvCell).join(",")}\r\n`);
  downloadFile(`${name}.csv`, `\ufeff${lines.join("")}`, "text/csv");
}

async function copyText(button) {
  const source = getElement(button.dataset.copy);
  const label = (button.dataset.label ??= button.textContent);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // The Clipboard API needs a secure context. Copying a selection does not.
    getSelection().selectAllChildren(source);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: press copy";
  }
  setTimeout(() => (button.textContent = label), 2000);
}

const tableRows = JSON.parse(getElement("exports").textContent);
for (const button of document.querySelectorAll("[data-table]")) {
  button.onclick = () => downloadCsv(button.dataset.table, tableRows[button.dataset.table]);
}
for (const button of document.querySelectorAll("[data-figure]")) {
  button.onclick = () => {
    const encoded = button.closest("figure").querySelector("img").src.split(",")[1];
    const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
    downloadFile(`${button.dataset.figure}.svg`, bytes, "image/svg+xml");
  };
}
for (const button of document.querySelectorAll("[data-copy]")) button.onclick = () => copyText(button);

// Show a hint on a table that overflows, and fade its right edge until it is scrolled to the end.
for (const container of document.querySelectorAll(".table .scroll")) {
  const updateOverflowClasses = () => {
    const { parentElement, scrollWidth, scrollLeft, clientWidth } = container;
    parentElement.classList.toggle("overflowing", scrollWidth > clientWidth + 1);
    parentElement.classList.toggle("clipped-right", scrollWidth - scrollLeft > clientWidth + 1);
  };
  container.addEventListener("scroll", updateOverflowClasses);
  new ResizeObserver(updateOverflowClasses).observe(container);
}
document.documentElement.classList.add("scripted");
