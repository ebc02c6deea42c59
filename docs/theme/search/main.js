// This replaces MkDocs's search, whose worker cannot start when the site is opened from disk.
// It lists the sections that have every word of the query, and first those with the most words in their title.

function showResults(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const countIn = (text) => words.filter((word) => text.toLowerCase().includes(word)).length;
  const sections = searchIndex.docs.filter((section) => section.location.includes("#"));
  const found = sections.filter((section) => countIn(`${section.title} ${section.text}`) === words.length);
  found.sort((first, second) => countIn(second.title) - countIn(first.title));

  const results = document.getElementById("mkdocs-search-results");
  results.textContent = found.length ? "" : "No section has all of those words.";
  for (const section of words.length ? found : []) {
    const page = searchIndex.docs.find((other) => other.location === section.location.split("#")[0]);
    const article = results.appendChild(document.createElement("article"));
    const link = article.appendChild(document.createElement("h3")).appendChild(document.createElement("a"));
    link.href = section.location;
    link.textContent = page.title === section.title ? page.title : `${page.title}: ${section.title}`;
    article.appendChild(document.createElement("p")).textContent = `${section.text.slice(0, 200)}…`;
  }
}

window.addEventListener("load", () => {
  const input = document.getElementById("mkdocs-search-query");
  if (!input) return; // only the page of results has it
  const script = document.head.appendChild(document.createElement("script"));
  script.onload = () => {
    input.value = new URLSearchParams(location.search).get("q") ?? "";
    input.addEventListener("input", () => showResults(input.value));
    showResults(input.value);
  };
  script.src = "search/search_index.js";
});
