#include "frontend/cli/export_report.h"

#include "frontend/cli/terminal.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {

ExportReport::ExportReport(const Context& terminal, bool as_json) : context_(terminal), as_json_(as_json) {
  context_.on_note = [this, show = terminal.on_note](const std::string& note) {
    notes_.push_back(note);
    show(note.starts_with(kWarning) ? note : "note: " + note);
  };
  context_.on_tally = [this](const Tally& tally) { account_.add(tally); };
}

void ExportReport::finish(const std::string& output, const Value& details) {
  if (as_json_) {
    const Value all = Value::map({{"output", output}});
    for (const auto& [key, value] : details.entries()) all.add(key, value);
    all.add("notes", Value::list_of(notes_));
    all.add("account", account_.to_value());
    print_json(all);
  } else {
    if (const std::string summary = account_.summary(); !summary.empty()) say(summary + " (--json names them)");
    print("wrote " + printable(output));
  }
  finish_output();
  notes_.clear();
  account_ = {};
}

}  // namespace tensorkeep::cli
