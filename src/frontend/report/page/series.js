// One line of a chart, as charts.cpp writes it, made ready for searching.

/** The index of the first of the sorted `values` that is not below `wanted`. */
function lowerBound(values, wanted) {
  let low = 0;
  let high = values.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (values[middle] < wanted) low = middle + 1;
    else high = middle;
  }
  return low;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

class Series {
  constructor({ x, y }) {
    this.x = Float64Array.from(x);
    this.y = Float64Array.from(y, Number);
  }

  get length() {
    return this.x.length;
  }

  /** The indices from which, and before which, x is within the range. */
  within([low, high]) {
    let end = lowerBound(this.x, high);
    while (end < this.length && this.x[end] <= high) ++end;
    return [lowerBound(this.x, low), end];
  }

  nearest(x) {
    const after = Math.min(lowerBound(this.x, x), this.length - 1);
    return after > 0 && x - this.x[after - 1] < this.x[after] - x ? after - 1 : after;
  }

  /** Several rows may have one x. */
  indexOf(x, y) {
    const [start, end] = this.within([x, x]);
    for (let index = start; index < end; ++index) {
      if (Object.is(this.y[index], y)) return index;
    }
    return this.nearest(x);
  }
}

/** From the least to the most important. A more important mark is drawn over another, and is picked before it. */
const MARKS = ["pruned", "kept", "diverged", "damaged", "best"];

class Line extends Series {
  constructor(line, runs) {
    super(line);
    this.run = line.run;
    this.runName = runs[line.run].name;
    this.label = [runs.length > 1 ? this.runName : "", line.label].filter(Boolean).join(": ");
    this.isThinned = line.thinned;
    this.divergesAt = line.divergesAt;
    this.superseded = line.superseded.map((stretch) => new Series(stretch));
    this.saves = line.saves.map(([entry, x, y]) => {
      const [name, mark] = runs[line.run].saves[entry];
      return { name, mark, index: this.indexOf(x, Number(y)) };
    });
    this.saves.sort((a, b) => a.index - b.index);
  }
}
