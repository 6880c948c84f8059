// Starts the page.

/** Keeps which of its parts are unfolded, and how far its tables are scrolled. */
function replaceContent(part, html) {
  const before = new Map();
  for (const { dataset, open, scrollTop, scrollLeft } of part.querySelectorAll("[data-name]"))
    before.set(dataset.name, { open, scrollTop, scrollLeft });
  part.innerHTML = html;
  for (const details of part.querySelectorAll("details")) details.open = before.get(details.dataset.name)?.open;
  for (const table of part.querySelectorAll(".scroll")) {
    const { scrollLeft = 0, scrollTop = 0 } = before.get(table.dataset.name) ?? {};
    table.scrollTo(scrollLeft, scrollTop);
  }
}

/** Where the clipboard may not be written, the command is left selected. */
async function copyCommand(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  await navigator.clipboard?.writeText(code.textContent);
}

function start() {
  const first = versionOfThisPage();
  const curves = new Curves(document.getElementById("curves"));
  curves.setData(JSON.parse(first.data));
  curves.connectRuns();
  document.addEventListener("click", ({ target }) => target.matches("button.copy") && copyCommand(target));
  new Follower(first, (version, before) => {
    for (const id of ["above", "below"]) {
      if (version[id] !== before[id]) replaceContent(document.getElementById(id), version[id]);
    }
    if (version.data !== before.data) curves.setData(JSON.parse(version.data));
    document.querySelector("h1").textContent = version.title;
    curves.connectRuns();
  });
}

if (isInFrameOfLivePage()) handOver();
else start();
