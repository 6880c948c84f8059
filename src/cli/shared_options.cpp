#include "cli/shared_options.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep::cli {

Option json_flag() { return flag("--json", "Print the result as JSON"); }

Option force_flag() { return flag("-f,--force", "Replace an existing output"); }

Options listing_options() {
  return {option("--state-file", "NAME", "TensorFlow's state file, if it is not \"checkpoint\""),
          option("--pattern", "RE", "Only names that start so are checkpoints")};
}

Options scoring_options() {
  return Options{option("--metric", "NAME", "The score that makes a checkpoint best"),
                 flag("--min", "Low is best"),
                 flag("--max", "High is best"),
                 option("--log", "FILE", "Take scores from a CSV, JSON Lines, text or TensorBoard log"),
                 option("--training", "N", "Which training in the log, if it holds several"),
                 option("--epoch-offset", "N", "A checkpoint's number minus its epoch in the log")} +
         listing_options();
}

Options runtime_options() {
  return {option("--device", "DEVICE", "Where the model runs: cpu, cuda or cuda:N", {"cpu", "cuda"}),
          option("--threads", "N", "How many threads it may use")};
}

Options network_options() {
  return Options{option("--weights", "PATH", "Take the weights from this checkpoint or run"),
                 option("--best", "N", "Average the run's N best"),
                 option("--last", "N", "Average the run's N last"),
                 option("--metric", "NAME", "The score that makes a checkpoint best"),
                 flag("--min", "Low is best"),
                 flag("--max", "High is best"),
                 option("--log", "FILE", "Take scores from this log"),
                 option("--signature", "NAME", "A SavedModel's signature"),
                 option("--outputs", "A,B", "A graph's outputs")} +
         runtime_options();
}

RunOptions run_options_from(const Arguments& arguments) {
  RunOptions options{.pattern = arguments.string("--pattern"),
                     .log = arguments.string("--log"),
                     .training = arguments.integer("--training", 1),
                     .epoch_offset = arguments.integer("--epoch-offset", INT32_MIN)};
  if (arguments.has("--state-file")) options.state_file = arguments.string("--state-file");
  return options;
}

Criterion criterion_from(const Arguments& arguments) {
  if (arguments.has("--min") && arguments.has("--max")) fail("give either --min or --max");
  Criterion criterion{arguments.string("--metric")};
  if (arguments.has("--min")) criterion.mode = Mode::kMin;
  if (arguments.has("--max")) criterion.mode = Mode::kMax;
  return criterion;
}

}  // namespace tensorkeep::cli
