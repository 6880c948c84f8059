// Draws one chart into an SVG element. However many rows there are, it makes a few shapes for each column of pixels.

const COLOURS = ["#3b7dd8", "#e07b1a", "#a05bd6", "#17a2a8", "#d6458f", "#a68b12", "#9c6b52", "#7f8aa0"];
const DASHES = ["none", "6 3", "2 3"];

function styleOfRun(run) {
  return { colour: COLOURS[run % COLOURS.length], dash: Math.floor(run / COLOURS.length) % DASHES.length };
}

function addShape(parent, tag, attributes, content = "") {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = content;
  return parent.appendChild(shape);
}

const RULER = document.createElement("canvas").getContext("2d");
RULER.font = "12px system-ui, sans-serif";

class Painter {
  constructor(svg, [width, height], xRange, yRange, isLog) {
    const MARGIN = 9;
    this.svg = svg;
    this.width = width;
    this.height = height;
    this.top = 4;
    this.bottom = height - 22;
    this.yTicks = yRange ? (isLog ? logTicks : linearTicks)(yRange, Math.round(height / 32)) : [];
    this.left = Math.ceil(Math.max(16, ...this.yTicks.map((tick) => RULER.measureText(tick.label).width))) + 10;
    this.x = new Scale(xRange, this.left + MARGIN, width - MARGIN);
    this.y = new Scale(yRange ?? [1, 1], this.bottom - MARGIN, this.top + MARGIN, isLog);
    this.counts = { notFinite: 0, notPositive: 0, offScale: 0 };
  }

  /** Where a row is shown. One that is off the scale, or is no number, is at the edge. */
  pointOf(line, index) {
    const value = line.y[index];
    let y = value <= 0 ? this.bottom : this.top;
    if (isDrawable(value, this.y.isLog)) y = clamp(this.y.place(value), this.top, this.bottom);
    return [this.x.place(line.x[index]), y];
  }

  paint(lines) {
    this.svg.replaceChildren();
    this.svg.setAttribute("viewBox", `0 0 ${this.width} ${this.height}`);
    this.paintAxes();
    const box = { x: this.left, y: this.top, width: this.width - this.left, height: this.bottom - this.top };
    // An inner svg element cuts off what lies outside it.
    const plot = addShape(this.svg, "svg", { ...box, viewBox: Object.values(box).join(" "), class: "plot" });
    for (const line of lines) this.paintLine(plot, line, lines);
    for (const mark of MARKS) {
      for (const line of lines) this.paintMarks(line, mark);
    }
    this.overlay = addShape(this.svg, "g", {});
  }

  paintAxes() {
    for (const { value, label } of this.yTicks) {
      const y = this.y.place(value);
      addShape(this.svg, "line", { class: "grid", x1: this.left, x2: this.width, y1: y, y2: y });
      addShape(this.svg, "text", { class: "y", x: this.left - 6, y: y + 4, "text-anchor": "end" }, label);
    }
    const widest = RULER.measureText(spelled(Math.round(this.x.high))).width;
    const count = Math.max(2, Math.floor((this.width - this.left) / (widest + 30)));
    for (const { value, label } of linearTicks([this.x.low, this.x.high], Math.min(count, 10), 1)) {
      const x = this.x.place(value);
      const half = RULER.measureText(label).width / 2 + 1;
      addShape(this.svg, "line", { class: "grid", x1: x, x2: x, y1: this.bottom, y2: this.bottom + 4 });
      const within = clamp(x, half, this.width - half);
      addShape(this.svg, "text", { class: "x", x: within, y: this.bottom + 17, "text-anchor": "middle" }, label);
    }
  }

  /** The rows in view, and one more at each end, gathered by the column of pixels that they fall in. */
  columnsOf(series, counts) {
    const [start, end] = series.within([this.x.low, this.x.high]);
    const columns = [];
    let column = null;
    for (let index = Math.max(start - 1, 0); index < Math.min(end + 1, series.length); ++index) {
      const x = this.x.place(series.x[index]);
      if (!column || Math.floor(x) !== Math.floor(column.x)) {
        column = { x, heights: [], top: Infinity, bottom: -Infinity, hasGap: false, hasNotFinite: false };
        columns.push(column);
      }
      const value = series.y[index];
      const isInView = index >= start && index < end;
      if (!isDrawable(value, this.y.isLog)) {
        column.hasGap = true;
        column.hasNotFinite ||= !Number.isFinite(value);
        if (isInView) ++counts[Number.isFinite(value) ? "notPositive" : "notFinite"];
        continue;
      }
      const y = clamp(this.y.place(value), -1e4, 1e4);
      if (isInView && (y < this.top || y > this.bottom)) ++counts.offScale;
      column.top = Math.min(column.top, y);
      column.bottom = Math.max(column.bottom, y);
      column.heights.push(y);
    }
    return columns;
  }

  /** Through the median of each column. It never bridges a value that cannot be drawn. */
  static pathThrough(columns) {
    let path = "";
    let isJoined = false;
    for (const { x, heights, hasGap } of columns) {
      if (heights.length > 0) {
        const point = `${x.toFixed(1)},${Float64Array.from(heights).sort()[heights.length >> 1].toFixed(1)}`;
        path += isJoined && !hasGap ? `L${point}` : `M${point}h0`;
      }
      isJoined = heights.length > 0 && !hasGap;
    }
    return path;
  }

  paintLine(plot, line, lines) {
    const { colour, dash } = styleOfRun(line.run);
    const group = addShape(plot, "g", { color: colour });
    const addStrokes = (name, columns, from, to) => {
      const d = columns.map((column) => `M${column.x.toFixed(1)},${from(column).toFixed(1)}V${to(column).toFixed(1)}`);
      if (d.length > 0) addShape(group, "path", { class: name, d: d.join("") });
    };
    const columns = this.columnsOf(line, this.counts);
    // With several runs, a band over the whole height would hide whose it is.
    const isAlone = lines.every((other) => other.run === line.run);
    const bandBottom = isAlone ? this.bottom : this.top + 8;
    if (line.divergesAt !== null) {
      const x = clamp(this.x.place(line.divergesAt), 0, this.width);
      const end = clamp(this.x.place(line.x.at(-1)) + 9, x, this.width);
      addShape(group, "rect", { class: "divergence", x, y: this.top, width: end - x, height: bandBottom - this.top });
      if (line.divergesAt >= this.x.low && line.divergesAt <= this.x.high)
        addShape(group, "path", { class: isAlone ? "onset alone" : "onset", d: `M${x},${this.top}V${this.bottom}` });
    }
    const isBeforeDivergence = (column) => line.divergesAt === null || column.x < this.x.place(line.divergesAt) - 1;
    const notFinite = columns.filter((column) => column.hasNotFinite);
    addStrokes("not-finite", notFinite, () => this.top, (column) => (isBeforeDivergence(column) ? bandBottom : this.top + 4));
    const superseded = line.superseded.map((stretch) => Painter.pathThrough(this.columnsOf(stretch, {}))).join("");
    if (superseded) addShape(group, "path", { class: "superseded", d: superseded });
    addStrokes("spread", columns.filter((column) => column.heights.length > 1), (column) => column.top, (column) => column.bottom);
    const place = lines.filter((other) => other.run === line.run).indexOf(line);
    const dashes = DASHES[(dash + place) % DASHES.length];
    addShape(group, "path", { class: "line", d: Painter.pathThrough(columns), "stroke-dasharray": dashes });
    this.paintArrows(group, columns.filter((column) => column.top < this.top), this.top + 1, 5);
    this.paintArrows(group, columns.filter((column) => column.bottom > this.bottom), this.bottom - 1, -5);
  }

  /** Where a line is off the scale. A line along the edge would pass for a plateau. */
  paintArrows(group, columns, y, height) {
    let d = "";
    let last = -Infinity;
    for (const { x } of columns) {
      if (x - last < 16) continue;
      d += `M${(x - 4).toFixed(1)},${y + height}l4,${-height}l4,${height}`;
      last = x;
    }
    if (d) addShape(group, "path", { class: "off-scale", d });
  }

  paintMarks(line, mark) {
    const [start, end] = line.within([this.x.low, this.x.high]);
    const saves = line.saves.filter((save) => save.mark === mark && save.index >= start && save.index < end);
    if (saves.length === 0) return;
    const room = (this.width - this.left) / saves.length;
    const isCrowded = room < 4;
    const group = addShape(this.svg, "g", { class: `mark ${mark}`, fill: styleOfRun(line.run).colour });
    if (isCrowded && mark === "pruned") {
      // They would bury the line, so they become ticks on the axis.
      const places = new Set(saves.map((save) => Math.round(this.pointOf(line, save.index)[0] / 2) * 2 + 0.5));
      addShape(group, "path", { d: [...places].map((x) => `M${x},${this.bottom}v-4`).join("") });
      return;
    }
    group.classList.toggle("crowded", isCrowded);
    const radius = mark === "best" ? 6 : clamp(room / 2, 1.5, mark === "pruned" ? 3 : 4);
    const taken = new Set();
    for (const save of saves) {
      const [cx, cy] = this.pointOf(line, save.index);
      const cell = `${Math.round(cx / 2)},${Math.round(cy / 2)}`;
      const isOffScale = Number.isFinite(line.y[save.index]) && (cy === this.top || cy === this.bottom);
      if (taken.has(cell) || (isOffScale && room < 20 && (mark === "kept" || mark === "pruned"))) continue;
      taken.add(cell);
      addShape(group, "circle", { cx, cy, r: radius });
    }
  }

  showCursor(point) {
    this.overlay.replaceChildren();
    if (!point) return;
    addShape(this.overlay, "line", { class: "cursor", x1: point[0], x2: point[0], y1: this.top, y2: this.bottom });
    addShape(this.overlay, "circle", { class: "cursor", cx: point[0], cy: point[1], r: 8 });
  }

  showSelection(from, to) {
    this.overlay.replaceChildren();
    const box = { x: Math.min(from, to), y: this.top, width: Math.abs(to - from), height: this.bottom - this.top };
    addShape(this.overlay, "rect", { class: "selection", ...box });
  }
}
