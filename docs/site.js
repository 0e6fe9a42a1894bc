// Marks each table that is wider than a phone's screen, and copies its headings to its cells for site.css.
for (const table of document.querySelectorAll(".md-typeset table:not([class])")) {
  const headings = [...table.querySelectorAll("th")].map((heading) => heading.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.heading = headings[cell.cellIndex];
  if (table.scrollWidth > table.closest("article").clientWidth) table.dataset.cards = "";
}
