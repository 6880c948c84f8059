#pragma once

#include "tensorkeep/frontend/settings.h"
#include "tensorkeep/io/file_system.h"

namespace tensorkeep {

/// One of Athena's configuration files, and our settings that are being made from it.
class AthenaRecipe {
 public:
  /// `given` are the user's own settings, which go before the file's.
  AthenaRecipe(const Value& given, FileSystem& fs);

  const Value& operator[](std::string_view section) const { return config_[section]; }
  const Value& whole() const { return config_; }
  bool is_given(std::string_view name) const { return !given_[name].is_null(); }
  FileSystem& fs() const { return fs_; }

  /// Does nothing for null or "".
  void set(std::string_view name, const Value& value);
  /// Athena is run from its own root, so a path may start at the working directory, or at any folder above the file.
  Value located(const Value& path) const;
  /// Sets the run, and which of its checkpoints are averaged.
  void read_weights(Settings& inference);

  Value result() const;

 private:
  const Value& given_;
  std::string path_;
  FileSystem& fs_;
  Value config_;
  Value out_ = Value::map();
};

/// Takes the settings that are in `usual`. Throws Error for one that has another value.
void require_usual(Settings& settings, const Value& usual);

}  // namespace tensorkeep
