#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensorkeep/core/matrix.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// The mean and variance of features, by speaker, as Athena's cmvn file holds them. "global" stands for everybody.
class Cmvn {
 public:
  static Cmvn read(FileSystem& fs, const std::string& path);
  std::string to_table() const;

  /// Counts frames towards the speaker's statistics, and everybody's.
  void add(const std::string& speaker, const Matrix& features);

  /// A speaker who has none of their own gets everybody's. Throws MismatchError if there are none, or of another width.
  void apply(const std::string& speaker, Matrix& features) const;
  void undo(const std::string& speaker, Matrix& features) const;

 private:
  struct Moments {
    double frames = 0;
    std::vector<double> mean;
    std::vector<double> variance;
  };
  const Moments& of(const std::string& speaker, std::size_t width) const;

  std::string path_ = "the statistics";
  std::map<std::string, Moments> speakers_;
};

}  // namespace tensorkeep
