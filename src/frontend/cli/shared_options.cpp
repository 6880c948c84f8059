#include "frontend/cli/shared_options.h"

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

Options weights_options() {
  return Options{option("--weights", "PATH", "Take the weights from this checkpoint or run"),
                 option("--best", "N", "Average the run's N best"), option("--last", "N", "Average the run's N last")} +
         scoring_options();
}

Options network_options() {
  return weights_options() +
         Options{option("--signature", "NAME", "A SavedModel's signature"),
                 option("--outputs", "A,B", "A graph's outputs")} +
         runtime_options();
}

}  // namespace tensorkeep::cli
