// The section of all charts. It keeps what the reader has chosen, also across a reload.

class Curves {
  static FIRST_SHOWN = 24;

  constructor(section) {
    this.section = section;
    this.view = { ranges: {}, log: [], full: [], hiddenRuns: [], filter: "", showsAll: false, ...history.state };
    this.runs = [];
    this.charts = new Map();
    // Only the charts near the window are drawn. The others are when they come into it.
    this.inSight = new Set();
    this.observer = new IntersectionObserver((changes) => this.see(changes), { rootMargin: "2000px" });

    addElement(section, "h2", { textContent: "Curves" });
    const bar = addElement(section, "div", { className: "bar" });
    this.legend = addElement(bar, "p", { className: "legend" });
    this.filter = addElement(bar, "input", { type: "search", placeholder: "Find a metric", ariaLabel: "Find a metric" });
    this.filter.value = this.view.filter;
    this.filter.oninput = () => this.change({ filter: this.filter.value });
    this.grid = addElement(section, "div", { className: "charts" });
    this.more = addElement(section, "button", { type: "button", onclick: () => this.change({ showsAll: true }) });
    addElement(section, "p", {
      className: "note keys",
      textContent:
        "Drag to zoom, with Shift to move; double-click for all. Keys on a chart: ← → rows, ↑ ↓ runs, " +
        "p n kept saves, b the best, + − 0 zoom, l log scale, o outliers.",
    });
    new ResizeObserver(() => this.draw()).observe(this.grid);
    window.addEventListener("beforeprint", () => this.shown.forEach((chart) => chart.draw()));
  }

  setData({ runs, charts }) {
    this.runs = runs;
    const before = this.charts;
    this.charts = new Map();
    for (const data of charts) {
      let key = `${data.title} by ${data.axis}`;
      while (this.charts.has(key)) key += ", again";
      const chart = before.get(key) ?? new Chart(key, this.view, () => this.change({}));
      chart.setData(data, runs);
      this.charts.set(key, chart);
    }
    this.section.hidden = charts.length === 0;
    this.filter.hidden = charts.length <= 6 && !this.view.filter;
    const marks = new Set(runs.flatMap((run) => run.saves.map(([, mark]) => mark)));
    this.legend.replaceChildren();
    for (const mark of MARKS.filter((one) => marks.has(one)).reverse()) {
      const textContent = mark === "best" && runs.length > 1 ? "best of its run" : mark;
      addElement(this.legend, "span", { className: `key ${mark}`, textContent });
    }
    this.arrange();
  }

  change(settings) {
    Object.assign(this.view, settings);
    this.arrange();
    // Browsers limit how often the history may be written.
    clearTimeout(this.saving);
    this.saving = setTimeout(() => history.replaceState(this.view, ""), 100);
  }

  /** Colours the runs' names elsewhere on the page, and lets their boxes hide them. */
  connectRuns() {
    for (const swatch of document.querySelectorAll(".swatch[data-run]")) {
      const { colour, dash } = styleOfRun(Number(swatch.dataset.run));
      swatch.style.color = colour;
      swatch.style.borderTopStyle = ["solid", "dashed", "dotted"][dash];
    }
    for (const box of document.querySelectorAll("input[data-run]")) {
      const { name } = this.runs[box.dataset.run];
      box.checked = !this.view.hiddenRuns.includes(name);
      box.onchange = () => {
        const others = this.view.hiddenRuns.filter((hidden) => hidden !== name);
        this.change({ hiddenRuns: box.checked ? others : [...others, name] });
      };
    }
  }

  arrange() {
    const wanted = this.view.filter.trim().toLowerCase();
    const found = [...this.charts.values()].filter((chart) => chart.name.toLowerCase().includes(wanted));
    const shown = this.view.showsAll ? found : found.slice(0, Curves.FIRST_SHOWN);
    this.more.hidden = shown.length === found.length;
    this.more.textContent = `Show the other ${found.length - shown.length} metrics`;
    // Moving an element would take the focus from it.
    if (shown.length !== this.shown?.length || shown.some((chart, i) => chart !== this.shown[i])) {
      this.shown = shown;
      this.grid.replaceChildren(...shown.map((chart) => chart.element));
      this.observer.disconnect();
      this.inSight.clear();
      for (const chart of shown) this.observer.observe(chart.element);
    }
    this.draw();
  }

  see(changes) {
    const byElement = new Map(this.shown.map((chart) => [chart.element, chart]));
    for (const { target, isIntersecting } of changes) {
      const chart = byElement.get(target);
      if (chart && isIntersecting) {
        this.inSight.add(chart);
        chart.draw();
      } else {
        this.inSight.delete(chart);
      }
    }
  }

  draw() {
    for (const chart of this.inSight) chart.draw();
  }
}
