// Which values a chart spans, where they go, and how they are spelled.

/** Maps values onto a stretch of pixels. Halves are taken, since a difference of huge values may overflow. */
class Scale {
  constructor([low, high], from, to, isLog = false) {
    Object.assign(this, { low, high, from, to, isLog });
    this.start = this.straightened(low) / 2;
    this.span = this.straightened(high) / 2 - this.start;
  }

  straightened(value) {
    return this.isLog ? Math.log10(value) : value;
  }

  place(value) {
    const share = this.span > 0 ? (this.straightened(value) / 2 - this.start) / this.span : 0.5;
    return this.from + share * (this.to - this.from);
  }

  /** Only for a linear scale. */
  valueAt(pixel) {
    return this.low + ((pixel - this.from) / (this.to - this.from)) * (this.high - this.low);
  }
}

function isDrawable(value, isLog) {
  return Number.isFinite(value) && (!isLog || value > 0);
}

function spelled(value) {
  const size = Math.abs(value);
  if (size > 0 && Number.isFinite(size) && (size < 1e-4 || size >= 1e9)) return value.toExponential();
  return value.toLocaleString("en-US", { maximumSignificantDigits: 12 });
}

/** Round numbers within the range, at most about `count`, each with as many digits as tell it from the next. */
function linearTicks([low, high], count, leastGap = 0) {
  const rough = Math.max(high / count - low / count, leastGap);
  if (!(high > low) || !(rough > 1e-300)) return [{ value: low, label: spelled(low) }];
  const power = Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * 10 ** power >= rough * 0.999) * 10 ** power;
  const largest = Math.max(Math.abs(low), Math.abs(high));
  const decimals = -Math.floor(Math.log10(gap) + 1e-9);
  const label = (value) => {
    if (value === 0) return "0";
    if (largest >= 1e-3 && largest < 1e7) {
      const digits = clamp(decimals, 0, 20);
      return value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
    }
    return value.toExponential(clamp(Math.floor(Math.log10(Math.abs(value)) + 1e-9) + decimals, 0, 15));
  };
  const first = Math.ceil(low / gap);
  const values = Array.from({ length: Math.ceil(count) + 2 }, (_, i) => (first + i) * gap);
  return values.filter((value) => value <= high).map((value) => ({ value, label: label(value) }));
}

function logTicks([low, high], count) {
  const decades = Math.log10(high) - Math.log10(low);
  if (!(decades >= 1)) return linearTicks([low, high], count);
  const stride = Math.ceil(decades / count);
  const factors = 3 * decades <= count + 1 ? [1, 2, 5] : 2 * decades <= count + 1 ? [1, 3] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low) / stride) * stride; power <= Math.log10(high); power += stride) {
    for (const value of factors.map((factor) => Number(`${factor}e${power}`))) {
      if (value >= low && value <= high) ticks.push({ value, label: spelled(value) });
    }
  }
  return ticks;
}

function rangeOf(values) {
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : null;
}

/**
 * The range that holds most of a line: without its first steep fall, its spikes, and all after it diverged. Those
 * would leave the rest a pixel tall. The best save is always within it, and so is the latest value of a healthy line.
 */
function rangeOfMost(line, range, isLog) {
  const FEWEST_ROWS = 8;
  const MOST_SAMPLED = 2000;
  let [start, end] = line.within(range);
  if (line.divergesAt !== null && line.divergesAt > line.x[start]) end = Math.min(end, lowerBound(line.x, line.divergesAt));
  const values = line.y.subarray(start, end).filter((value) => isDrawable(value, isLog));
  const all = rangeOf(values);
  if (values.length < FEWEST_ROWS) return all;
  const stride = Math.ceil(values.length / MOST_SAMPLED);
  const sorted = values.filter((_, i) => i % stride === 0).sort();
  const [low, high] = [0.2, 0.8].map((share) => sorted[Math.floor(share * sorted.length)]);
  if (low === high) return all;
  const reach = isLog ? [low * (low / high), high * (high / low)] : [low - (high - low), high + (high - low)];
  const best = line.saves.filter((save) => save.mark === "best" && save.index >= start && save.index < end);
  const latest = line.divergesAt === null ? values.at(-1) : NaN;
  const needed = [latest, ...best.map((save) => line.y[save.index])].filter((value) => isDrawable(value, isLog));
  // An end that is not far off is kept too.
  const [wholeLow, wholeHigh] = all.map((value) => new Scale([low, high], 0, 1, isLog).place(value));
  return rangeOf([wholeLow > -3 ? all[0] : reach[0], wholeHigh < 4 ? all[1] : reach[1], ...needed]);
}

/** Leaves out the ranges of runs that are far from all the others, as long as those are the majority. */
function withoutStrays(ranges, lines, isLog) {
  const hasOneLineARun = new Set(lines.map((line) => line.run)).size === lines.length;
  let kept = ranges;
  while (hasOneLineARun && kept.length > 2 && 2 * (kept.length - 1) > ranges.length) {
    const isStray = (one) => {
      const others = new Scale(rangeOf(kept.filter((other) => other !== one).flat()), 0, 1, isLog);
      return others.span > 0 && (others.place(one[0]) < -3 || others.place(one[1]) > 4);
    };
    const stray = kept.find(isStray);
    if (!stray) break;
    kept = kept.filter((one) => one !== stray);
  }
  return kept;
}

/** The range of all that can be drawn of the lines, and that of most of it. Both are null if nothing can be. */
function valueRanges(lines, range, isLog) {
  const ofAll = (line) => rangeOf(line.y.subarray(...line.within(range)).filter((value) => isDrawable(value, isLog)));
  const all = rangeOf(lines.flatMap((line) => ofAll(line) ?? []));
  const own = lines.map((line) => rangeOfMost(line, range, isLog)).filter(Boolean);
  const most = rangeOf(withoutStrays(own, lines, isLog).flat()) ?? all;
  if (!all) return { all, most };
  const isWorthIt = new Scale(all, 0, 1, isLog).span > 2 * new Scale(most, 0, 1, isLog).span && most[1] > most[0];
  return { all, most: isWorthIt ? most : all };
}
