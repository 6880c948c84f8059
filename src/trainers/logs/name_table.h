#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

namespace tensorkeep {

struct NameHash {
  using is_transparent = void;
  std::size_t operator()(std::string_view name) const { return std::hash<std::string_view>()(name); }
};

/// A hash table that is searched without copying the name.
template <class T>
using ByName = std::unordered_map<std::string, T, NameHash, std::equal_to<>>;

/// For the names in a log's lines, which mostly come in the same order each time. It first tries the name that followed
/// the last one before, and so seldom needs to hash.
template <class T>
class NameTable {
 public:
  NameTable() = default;
  NameTable(const NameTable&) = delete;
  NameTable& operator=(const NameTable&) = delete;

  std::size_t size() const { return slots_.size(); }

  /// Null if it is not there.
  T* find(std::string_view name) {
    if (last_ && last_->next && last_->next->name == name) {
      last_ = last_->next;
      return &last_->value;
    }
    const auto found = slots_.find(name);
    return found == slots_.end() ? nullptr : &visit(found->second);
  }

  T& add(std::string_view name, T value) {
    auto& [key, slot] = *slots_.emplace(name, Slot{std::move(value)}).first;
    slot.name = key;
    return visit(slot);
  }

  void clear() {
    slots_.clear();
    last_ = nullptr;
  }

 private:
  struct Slot {
    T value;
    std::string_view name;
    Slot* next = nullptr;
  };

  T& visit(Slot& slot) {
    if (last_) last_->next = &slot;
    last_ = &slot;
    return slot.value;
  }

  ByName<Slot> slots_;
  Slot* last_ = nullptr;
};

}  // namespace tensorkeep
