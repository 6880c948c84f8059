#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tensorkeep/runs/choose.h"
#include "tensorkeep/runs/retention.h"

namespace tensorkeep {

struct ReportOptions {
  RunOptions run;
  Criterion criterion;
  /// Makes a live page, which the caller writes again about this often. 0 for a page that stands.
  int refresh_seconds = 0;
  /// The rules whose effect is shown. Without any, those that the run was saved with. Its criterion is not used.
  Retention retention;
};

/// Makes one self-contained HTML page about a run. It reads every checkpoint, but each only once, however often the
/// page is made again. A live page spreads that reading over its versions.
class Reporter {
 public:
  Reporter(const std::string& folder, ReportOptions options, Context context = {});
  Reporter(Reporter&&) noexcept;
  Reporter& operator=(Reporter&&) noexcept;
  ~Reporter();

  /// `paths` are runs, or folders of runs. Several are drawn together and ranked, and only their headers are read.
  static Reporter of_sweep(std::vector<std::string> paths, ReportOptions options, Context context = {});

  std::string page();
  /// Replaces a file that this object did not write only with `force`. Once a live page has been written, a failure to
  /// read the run is shown on it, and not thrown.
  void write(const std::string& path, bool force);
  /// Makes the pages that follow say that they are no longer kept up to date.
  void end_watching();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorkeep
