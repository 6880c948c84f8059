// One chart: its buttons, and reading and zooming it by pointer, touch and keyboard.

function addElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

class Chart {
  /** `view` is what the reader has chosen, for all charts. `onChange` is called when this one has changed that. */
  constructor(key, view, onChange) {
    Object.assign(this, { key, view, onChange, cursor: null, drag: null, painter: null, lines: [] });
    this.element = document.createElement("figure");
    const caption = addElement(this.element, "figcaption");
    this.title = addElement(caption, "span", { className: "title" });
    const addButton = (textContent, title, onclick) =>
      addElement(caption, "button", { type: "button", textContent, title, ariaLabel: title, onclick });
    this.fullButton = addButton("Outliers", "Show outliers", () => this.toggle("full"));
    this.logButton = addButton("Log", "Log scale", () => this.toggle("log"));
    addButton("+", "Zoom in", () => this.zoom(1 / 2));
    addButton("−", "Zoom out", () => this.zoom(2));
    this.resetButton = addButton("All", "Undo the zoom", () => this.setRange(null));

    this.area = addElement(this.element, "div", { className: "area", tabIndex: 0, role: "application" });
    this.svg = addShape(this.area, "svg", { "aria-hidden": "true" });
    this.tip = addElement(this.area, "div", { className: "tip", role: "status", hidden: true });
    this.footer = addElement(this.element, "p", { className: "footer" });
    this.area.onpointerdown = (event) => this.press(event);
    this.area.onpointermove = (event) => this.move(event);
    this.area.onpointerup = (event) => this.release(event);
    this.area.onpointercancel = () => (this.drag = null);
    this.area.onpointerleave = (event) => event.pointerType === "touch" || this.setCursor(null);
    this.area.onblur = () => this.setCursor(null);
    this.area.ondblclick = () => this.setRange(null);
    this.area.onkeydown = (event) => this.type(event);
    this.area.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  setData(chart, runs) {
    this.name = chart.title;
    this.axis = chart.axis;
    this.allLines = chart.lines.map((line) => new Line(line, runs));
    const ends = this.allLines.flatMap((line) => [line, ...line.superseded]).flatMap(({ x }) => [x[0], x.at(-1)]);
    this.wholeRange = rangeOf(ends);
    this.element.classList.toggle("main", chart.isMain);
    this.title.textContent = chart.title;
    this.area.ariaLabel = `${chart.title} by ${chart.axis}. The arrow keys read its values.`;
  }

  /** Charts by the same count are zoomed together. */
  get range() {
    return this.view.ranges[this.axis] ?? this.wholeRange;
  }

  has(setting) {
    return this.view[setting].includes(this.key);
  }

  toggle(setting) {
    const keys = this.view[setting];
    this.view[setting] = this.has(setting) ? keys.filter((key) => key !== this.key) : [...keys, this.key];
    this.onChange();
  }

  setRange(range) {
    const [first, last] = this.wholeRange;
    if (!range || range[1] - range[0] >= last - first) {
      delete this.view.ranges[this.axis];
    } else {
      const width = Math.max(range[1] - range[0], Math.min(2, last - first));
      const low = clamp(range[0], first, last - width);
      this.view.ranges[this.axis] = [low, low + width];
    }
    this.onChange();
  }

  /** Around the cursor; without one, the latest values stay in view. */
  zoom(factor, centre = this.cursor?.line.x[this.cursor.index] ?? this.range[1]) {
    this.setRange(this.range.map((end) => centre + (end - centre) * factor));
  }

  pan(distance) {
    this.setRange(this.range.map((end) => end + distance));
  }

  draw() {
    const isLog = this.has("log");
    this.lines = this.allLines.filter((line) => !this.view.hiddenRuns.includes(line.runName));
    const { all, most } = valueRanges(this.lines, this.range, isLog);
    const size = [this.area.clientWidth, this.area.clientHeight];
    this.painter = new Painter(this.svg, size, this.range, this.has("full") ? all : most, isLog);
    this.painter.paint(this.lines);
    this.logButton.ariaPressed = isLog;
    this.fullButton.ariaPressed = this.has("full");
    this.fullButton.disabled = most === all;
    this.resetButton.disabled = !this.view.ranges[this.axis];
    this.footer.textContent = this.footerText();
    this.setCursor(this.cursorAfterChange());
  }

  footerText() {
    const { notFinite, notPositive, offScale } = this.painter.counts;
    const said = [`By ${this.axis}`];
    if (this.lines.length === 1) said.push(`latest ${spelled(this.lines[0].y.at(-1))}`);
    if (notFinite) said.push(`${spelled(notFinite)} NaN or infinite`);
    if (offScale) said.push(`${spelled(offScale)} off the scale`);
    if (notPositive) said.push(`${spelled(notPositive)} not above zero, and so not on a log scale`);
    if (this.svg.querySelector(".mark.pruned path")) said.push("grey ticks are pruned saves");
    if (this.lines.some((line) => line.superseded.length > 0)) said.push("dotted rows were redone after a resume");
    if (this.lines.some((line) => line.isThinned)) said.push("thinned out, as the log is very long");
    const [solid, dashed] = this.lines.filter((line) => line.run === this.lines[0].run);
    if (dashed) said.push(`solid is ${solid.label}`, `dashed is ${dashed.label}`);
    return said.join(" · ");
  }

  /** The same row, among lines that may have been replaced. */
  cursorAfterChange() {
    const old = this.cursor;
    const line = old && this.lines.find((one) => one.runName === old.line.runName && one.label === old.line.label);
    const x = old?.line.x[old.index];
    if (!line || x < this.range[0] || x > this.range[1]) return null;
    return { line, index: line.indexOf(x, old.line.y[old.index]) };
  }

  setCursor(cursor) {
    this.cursor = cursor;
    const point = cursor && this.painter.pointOf(cursor.line, cursor.index);
    this.painter?.showCursor(point);
    this.tip.hidden = !cursor;
    if (!cursor) return;
    this.fillTip(cursor);
    const width = this.tip.offsetWidth;
    const left = point[0] > this.area.clientWidth / 2 ? point[0] - width - 14 : point[0] + 14;
    this.tip.style.left = `${clamp(left, 0, this.area.clientWidth - width)}px`;
    this.tip.classList.toggle("low", point[1] < this.painter.height / 2);
  }

  fillTip({ line, index }) {
    const MOST_LINES = 8;
    const x = line.x[index];
    // Rows of one step are drawn side by side.
    const spelledPlace = (place) => spelled(this.axis === "step" ? Math.floor(place) : place);
    this.tip.replaceChildren();
    addElement(this.tip, "div", { textContent: `${this.axis} ${spelledPlace(x)}` });
    const addValue = (one, at) => {
      const row = addElement(this.tip, "div");
      if (this.lines.length > 1) addElement(row, "span", { className: "swatch" }).style.color = styleOfRun(one.run).colour;
      addElement(row, "b", { textContent: spelled(one.y[at]) });
      row.append(` ${one.label}${one.x[at] === x ? "" : ` at ${spelledPlace(one.x[at])}`}`);
    };
    addValue(line, index);
    for (const save of line.saves.filter((one) => one.index === index))
      addElement(this.tip, "div", { className: save.mark, textContent: `${save.name}: ${save.mark}` });
    const others = this.lines.filter((one) => one !== line && x >= one.x[0] && x <= one.x.at(-1));
    for (const other of others.slice(0, MOST_LINES)) addValue(other, other.nearest(x));
  }

  /** A save whose mark is under the pointer; else the nearest of the rows that are about at its x. */
  pick(px, py) {
    const REACH = { best: 8, damaged: 6, diverged: 6, kept: 5, pruned: 3 };
    let picked = null;
    const consider = (line, index, rank) => {
      const [x, y] = this.painter.pointOf(line, index);
      const distance = Math.hypot(x - px, y - py);
      if (rank >= 0 && distance > REACH[MARKS[rank]]) return;
      if (!picked || rank > picked.rank || (rank === picked.rank && distance < picked.distance))
        picked = { line, index, rank, distance };
    };
    const scale = this.painter.x;
    for (const line of this.lines) {
      const [first, end] = line.within(this.range);
      if (first === end) continue;
      for (const save of line.saves) {
        if (save.index >= first && save.index < end) consider(line, save.index, MARKS.indexOf(save.mark));
      }
      consider(line, clamp(line.nearest(scale.valueAt(px)), first, end - 1), -1);
      const [start, stop] = line.within([scale.valueAt(px - 2), scale.valueAt(px + 2)]);
      for (let index = Math.max(start, first); index < Math.min(stop, end); ++index) consider(line, index, -1);
    }
    return picked;
  }

  placeOf(event) {
    const box = this.area.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  }

  press(event) {
    if (!this.painter || event.button !== 0) return;
    const [x, y] = this.placeOf(event);
    // A finger reads values until the chart is zoomed, and then moves it.
    const isTouch = event.pointerType === "touch";
    const pans = event.shiftKey || (isTouch && this.view.ranges[this.axis]);
    if (pans || !isTouch) this.drag = { start: x, last: x, pans };
    this.area.setPointerCapture(event.pointerId);
    this.setCursor(this.pick(x, y));
  }

  move(event) {
    if (!this.painter) return;
    const [x, y] = this.placeOf(event);
    if (this.drag?.pans) {
      this.pan(this.painter.x.valueAt(this.drag.last) - this.painter.x.valueAt(x));
      this.drag.last = x;
    } else if (this.isSelecting(x)) {
      this.setCursor(null);
      this.painter.showSelection(this.drag.start, x);
    } else {
      this.setCursor(this.pick(x, y));
    }
  }

  isSelecting(x) {
    return this.drag && !this.drag.pans && Math.abs(x - this.drag.start) > 5;
  }

  release(event) {
    const [x] = this.placeOf(event);
    if (this.isSelecting(x)) {
      const ends = [this.drag.start, x].map((end) => clamp(this.painter.x.valueAt(end), ...this.range));
      this.setRange(rangeOf(ends));
    }
    this.drag = null;
  }

  /** A plain turn of the wheel is left to scroll the page. A pinch on a touchpad comes as one with Ctrl. */
  wheel(event) {
    if (!this.painter) return;
    const scale = this.painter.x;
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(clamp(event.deltaY / 100, -0.5, 0.5)), scale.valueAt(this.placeOf(event)[0]));
    } else if (this.view.ranges[this.axis] && Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.pan(scale.valueAt(event.deltaX) - scale.valueAt(0));
    } else {
      return;
    }
    event.preventDefault();
  }

  type(event) {
    if (!this.painter || this.lines.length === 0 || event.ctrlKey || event.metaKey || event.altKey) return;
    const actions = {
      "+": () => this.zoom(1 / 2),
      "=": () => this.zoom(1 / 2),
      "-": () => this.zoom(2),
      0: () => this.setRange(null),
      l: () => this.toggle("log"),
      o: () => this.toggle("full"),
      Escape: () => this.setCursor(null),
    };
    const cursor = this.cursorAfterKey(event);
    if (cursor) this.goTo(cursor);
    else if (Object.hasOwn(actions, event.key)) actions[event.key]();
    else return;
    event.preventDefault();
  }

  /** Null for a key that does not move the cursor. */
  cursorAfterKey({ key, shiftKey }) {
    const line = this.cursor?.line ?? this.lines[0];
    const [start, end] = line.within(this.range);
    const index = this.cursor?.index ?? end - 1;
    let stride = shiftKey ? Math.ceil((end - start) / 20) : 1;
    // The first key shows the last row.
    if (!this.cursor) stride = 0;
    const at = (wanted) => ({ line, index: clamp(wanted, 0, line.length - 1) });
    const onOtherLine = (turn) => {
      const other = this.lines.at((this.lines.indexOf(line) + turn) % this.lines.length);
      return { line: other, index: other.nearest(line.x[Math.max(index, 0)]) };
    };
    const present = line.saves.filter((save) => save.mark !== "pruned");
    if (key === "ArrowLeft") return at(index - stride);
    if (key === "ArrowRight") return at(index + stride);
    if (key === "Home") return at(0);
    if (key === "End") return at(line.length - 1);
    if (key === "ArrowUp" && this.lines.length > 1) return onOtherLine(-1);
    if (key === "ArrowDown" && this.lines.length > 1) return onOtherLine(1);
    if (key === "p") return at(present.findLast((save) => save.index < index)?.index ?? index);
    if (key === "n") return at(present.find((save) => save.index > index)?.index ?? index);
    if (key === "b") return at(present.find((save) => save.mark === "best")?.index ?? index);
    return null;
  }

  /** Moves the view along if the row is outside it. */
  goTo(cursor) {
    const x = cursor.line.x[cursor.index];
    const [low, high] = this.range;
    if (x < low || x > high) this.pan(x - (low + high) / 2);
    this.setCursor(cursor);
  }
}
