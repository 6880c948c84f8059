#pragma once

#include <set>

#include "tensorkeep/inference/networks/networks.h"

namespace tensorkeep {

/// What --feed says of a model's inputs: the role of one whose name does not tell, or the value that it always gets.
class Feeds {
 public:
  /// Throws Error for what is neither a role nor a value.
  explicit Feeds(const std::vector<std::pair<std::string, Value>>& given);

  /// The model as the searches are to see it: an input with a role has that role's name, and one with a value is gone.
  std::shared_ptr<Model> apply_to(std::shared_ptr<Model> model);
  /// Throws Error if none of the models had one of the inputs.
  void require_all_used() const;

  struct Feed {
    std::string input;
    /// One of these two is set.
    std::string new_name;
    Value value;
  };

 private:
  std::vector<Feed> feeds_;
  std::set<std::string> used_;
  std::vector<std::string> inputs_seen_;
};

}  // namespace tensorkeep
