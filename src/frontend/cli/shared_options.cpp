#include "frontend/cli/shared_options.h"

namespace tensorkeep::cli {

Option json_flag() { return flag("--json", "Print the result as JSON"); }

Option force_flag() { return flag("-f,--force", "Replace an existing output"); }

Option part_option() {
  return option("--part", "NAME", "The one model meant, where a save holds several: ema, unet, model_1");
}

Option role_option() {
  return repeatable(option("--role", "RE=ROLE", "Give tensors a role: model, optimizer or other"));
}

Options listing_options() {
  return {option("--state-file", "NAME", "TensorFlow's state file, if it is not \"checkpoint\""),
          option("--pattern", "RE", "Only names that start so are checkpoints"),
          flag("--one-training", "The saves are of one training, whatever their files' times suggest")};
}

Options scoring_options() {
  return Options{option("--metric", "NAME", "The score that makes a checkpoint best"),
                 flag("--min", "Low is best"),
                 flag("--max", "High is best"),
                 option("--log", "FILE", "Take scores from a table, JSON or text, or from TensorBoard, MLflow or W&B"),
                 option("--training", "N", "Which training in the log, if it holds several"),
                 option("--epoch-offset", "N", "A checkpoint's number minus its epoch in the log")} +
         listing_options();
}

Options retention_options() {
  return {option("--keep-last", "N", "Keep the N newest; at least 1"),
          option("--keep-best", "N", "Keep the N best; 1 if there are scores, unless told"),
          option("--keep-every", "N", "Keep steps that are multiples of N"),
          option("--keep-every-hours", "N", "Keep one every N hours"),
          option("--keep-resumable", "N", "Only the N newest keep their training state; the others, their model")};
}

Options runtime_options() {
  return {option("--device", "DEVICE", "Where the model runs: cpu, cuda or cuda:N", {"cpu", "cuda"}),
          option("--threads", "N", "How many threads it may use")};
}

Options weights_options() {
  return Options{option("--weights", "PATH", "Take the weights from this checkpoint or run"),
                 option("--best", "N", "Average the run's N best"), option("--last", "N", "Average the run's N last"),
                 part_option()} +
         scoring_options();
}

Options network_options() {
  return weights_options() +
         Options{
             option("--signature", "NAME", "A SavedModel's signature"), option("--outputs", "A,B", "A graph's outputs"),
             repeatable(option("--feed", "NAME=WHAT", "Give an input a role, such as speaker or length, or a value"))} +
         runtime_options();
}

}  // namespace tensorkeep::cli
