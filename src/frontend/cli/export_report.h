#pragma once

#include <string>
#include <vector>

#include "frontend/account.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep::cli {

/// What a command that writes a checkpoint says. Notes show at once, and the routine is summed up at the end.
class ExportReport {
 public:
  ExportReport(const Context& terminal, bool as_json);
  ExportReport(const ExportReport&) = delete;
  ExportReport& operator=(const ExportReport&) = delete;

  /// For the export.
  const Context& context() const { return context_; }

  /// Reports one output, and is then ready for another. `details` is a map of further entries for JSON.
  void finish(const std::string& output, const Value& details = {});

 private:
  Context context_;
  bool as_json_;
  std::vector<std::string> notes_;
  Account account_;
};

}  // namespace tensorkeep::cli
