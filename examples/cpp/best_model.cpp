// Averages the three best checkpoints of a run into one file: best_model RUN OUT

#include <tensorkeep/tensorkeep.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: best_model RUN OUT\n";
    return 2;
  }
  try {
    tensorkeep::AverageOptions options;
    options.best = 3;
    const tensorkeep::Average result = tensorkeep::average({argv[1]}, argv[2], options);
    for (const tensorkeep::Ingredient& input : result.inputs) {
      std::cout << input.path << ": " << result.metric << ' ' << input.score.value_or(0) << '\n';
    }
    std::cout << "wrote " << result.output << '\n';
    return 0;
  } catch (const tensorkeep::Error& error) {
    std::cerr << "best_model: " << error.what() << '\n';
    return 2;
  }
}
