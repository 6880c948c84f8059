#include "frontend/report/charts.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "conventions/metrics.h"
#include "frontend/report/html.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

enum class Prominence : std::uint8_t { kRanks, kTrainingLoss, kHeldOut, kQuality, kIncidental, kMemory };

struct ChartLine {
  std::size_t run = 0;
  const Curve* curve = nullptr;
  /// Tells it from the other lines of its run.
  std::string label;
  std::optional<double> diverges_at;
};

struct Chart {
  std::string title;
  std::string axis;
  Prominence prominence = Prominence::kIncidental;
  std::vector<ChartLine> lines;
};

Prominence prominence_of(const RunFacts& run, const std::string& metric) {
  if (run.ranking && run.ranking->metric == metric) return Prominence::kRanks;
  if (!measures_quality(metric)) return Prominence::kIncidental;
  if (is_held_out(metric)) return Prominence::kHeldOut;
  return is_training_loss(metric) ? Prominence::kTrainingLoss : Prominence::kQuality;
}

/// The loss is shaded also where only another curve shows the divergence. The Trainer logs a loss of NaN as 0.
std::optional<double> start_of_shading(const RunFacts& run, std::size_t index) {
  const std::vector<Curve>& curves = run.curves.curves;
  if (const std::optional<Divergence>& own = run.divergences[index]) return own->x;
  std::optional<double> start;
  for (std::size_t i = 0; is_whole_loss(curves[index].metric) && i < curves.size(); ++i) {
    const std::optional<Divergence>& other = run.divergences[i];
    if (other && curves[i].axis == curves[index].axis) start = std::min(other->x, start.value_or(other->x));
  }
  return start;
}

void label_lines_of_one_run(Chart& chart) {
  for (ChartLine& line : chart.lines) {
    if (std::ranges::count(chart.lines, line.run, &ChartLine::run) == 1) continue;
    const Curve& curve = *line.curve;
    line.label = text("{} {}", curve.metric, curve.source.empty() ? "of the saves" : "in " + curve.source);
  }
}

std::vector<Chart> charts_of_metrics(const std::vector<RunFacts>& runs) {
  std::vector<Chart> charts;
  std::map<std::pair<std::string, std::string>, std::size_t> indices;
  for (std::size_t run = 0; run < runs.size(); ++run) {
    std::map<std::string, std::string> spellings;
    for (std::size_t i = 0; i < runs[run].curves.curves.size(); ++i) {
      const Curve& curve = runs[run].curves.curves[i];
      // Two runs may spell one metric in two ways. Within a run, two spellings are two metrics.
      const std::string essence = essence_of_metric(curve.metric);
      const bool is_first_spelling = spellings.try_emplace(essence, curve.metric).first->second == curve.metric;
      const std::string key = is_first_spelling ? essence : " " + curve.metric;
      const auto [index, is_new] = indices.try_emplace({key, curve.axis}, charts.size());
      if (is_new) charts.push_back({curve.metric, curve.axis});
      Chart& chart = charts[index->second];
      chart.prominence = std::min(chart.prominence, prominence_of(runs[run], curve.metric));
      chart.lines.push_back({.run = run, .curve = &curve, .diverges_at = start_of_shading(runs[run], i)});
    }
  }
  std::ranges::for_each(charts, label_lines_of_one_run);
  std::ranges::stable_sort(charts, {}, &Chart::prominence);
  return charts;
}

Curve curve_of_memory(const RunFacts& run, std::uint64_t MemorySample::* bytes) {
  Curve curve{.axis = "epoch"};
  for (const MemorySample& sample : run.memory)
    curve.points.push_back({static_cast<double>(sample.epoch), static_cast<double>(sample.*bytes) / 0x1p20});
  return curve;
}

/// JSON has no NaN, but JavaScript's Number() reads these strings.
std::string json_of_value(double value) {
  if (std::isnan(value)) return R"("NaN")";
  if (std::isinf(value)) return value > 0 ? R"("Infinity")" : R"("-Infinity")";
  return text("{:.7g}", value);
}

std::string json_of_position(double x) { return text("{}", std::round(x * 1e6) / 1e6); }

/// The members "x" and "y" of an object.
std::string json_of_points(const std::vector<Curve::Point>& points) {
  std::string xs;
  std::string ys;
  for (const Curve::Point& point : points) {
    const std::string_view comma = xs.empty() ? "" : ",";
    xs.append(comma).append(json_of_position(point.x));
    ys.append(comma).append(json_of_value(point.y));
  }
  return text(R"("x":[{}],"y":[{}])", xs, ys);
}

std::string json_of_line(const ChartLine& line, const RunFacts& run) {
  const Curve& curve = *line.curve;
  std::vector<std::string> saves;
  for (const auto& [entry, point] : curve.saves) {
    if (mark_of(run.saves[entry].standing).empty()) continue;
    saves.push_back(text("[{},{},{}]", entry, json_of_position(point.x), json_of_value(point.y)));
  }
  std::vector<std::string> superseded;
  superseded.reserve(curve.superseded.size());
  for (const auto& stretch : curve.superseded) superseded.push_back(text("{{{}}}", json_of_points(stretch)));
  return text(R"({{"run":{},"label":{},"thinned":{},"divergesAt":{},"saves":[{}],"superseded":[{}],{}}})", line.run,
              html::json_string(line.label), curve.is_thinned,
              line.diverges_at ? json_of_position(*line.diverges_at) : "null", join(saves, ","), join(superseded, ","),
              json_of_points(curve.points));
}

std::string json_of_chart(const Chart& chart, const std::vector<RunFacts>& runs) {
  std::vector<std::string> lines;
  lines.reserve(chart.lines.size());
  for (const ChartLine& line : chart.lines) lines.push_back(json_of_line(line, runs[line.run]));
  return text(R"({{"title":{},"axis":{},"isMain":{},"lines":[{}]}})", html::json_string(chart.title),
              html::json_string(chart.axis), chart.prominence == Prominence::kRanks, join(lines, ",\n"));
}

std::string json_of_run(const RunFacts& run) {
  std::vector<std::string> saves;
  saves.reserve(run.saves.size());
  for (std::size_t i = 0; i < run.saves.size(); ++i)
    saves.push_back(
        text(R"([{},"{}"])", html::json_string(run.listing.entries[i].name), mark_of(run.saves[i].standing)));
  return text(R"({{"name":{},"saves":[{}]}})", html::json_string(run.name), join(saves, ","));
}

}  // namespace

std::string_view mark_of(Standing standing) {
  switch (standing) {
    case Standing::kBest: return "best";
    case Standing::kKept: return "kept";
    case Standing::kPruned: return "pruned";
    case Standing::kDamaged: return "damaged";
    case Standing::kDiverged: return "diverged";
    default: return "";
  }
}

Charts charts_of(const std::vector<RunFacts>& runs) {
  std::vector<Chart> charts = charts_of_metrics(runs);
  std::deque<Curve> memory_curves;
  Chart memory{"memory, MiB", "epoch", Prominence::kMemory};
  for (std::size_t run = 0; run < runs.size(); ++run) {
    if (runs[run].memory.empty()) continue;
    const Curve& resident = memory_curves.emplace_back(curve_of_memory(runs[run], &MemorySample::resident));
    const Curve& peak = memory_curves.emplace_back(curve_of_memory(runs[run], &MemorySample::peak));
    memory.lines.push_back({run, &resident, "resident"});
    memory.lines.push_back({run, &peak, "peak"});
  }
  if (!memory.lines.empty()) charts.push_back(memory);

  Charts result;
  std::vector<std::string> of_charts;
  for (const Chart& chart : charts) {
    const auto is_single = [](const ChartLine& line) { return line.curve->points.size() == 1; };
    const bool needs_chart = chart.prominence == Prominence::kRanks || chart.prominence == Prominence::kMemory;
    if (!needs_chart && std::ranges::all_of(chart.lines, is_single)) {
      std::vector<std::string> values;
      values.reserve(chart.lines.size());
      for (const ChartLine& line : chart.lines) {
        const std::string whose = runs.size() > 1 ? text(" ({})", runs[line.run].name) : "";
        values.push_back(text("{:.6g}{}", line.curve->points[0].y, whose));
      }
      result.single_values.push_back(text("{} {}", chart.title, join(values, ", ")));
    } else {
      of_charts.push_back(json_of_chart(chart, runs));
    }
  }
  std::vector<std::string> of_runs;
  std::ranges::transform(runs, std::back_inserter(of_runs), json_of_run);
  result.is_empty = of_charts.empty();
  result.json = text("{{\"runs\":[{}],\n\"charts\":[{}]}}", join(of_runs, ",\n"), join(of_charts, ",\n"));
  return result;
}

}  // namespace tensorkeep
