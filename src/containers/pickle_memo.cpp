#include "containers/pickle_memo.h"

#include "containers/pickle_limits.h"
#include "containers/pickle_opcodes.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::pickle {
namespace {

constexpr std::uint64_t kFilterBits = 1 << 20;

}  // namespace

Memo::Memo(Cursor pickle) {
  std::unordered_map<std::uint64_t, Value> wanted;
  for (Op op = pickle.number<Op>(); op != Op::kStop; op = pickle.number<Op>()) {
    if (op == Op::kGet1) {
      wanted.try_emplace(pickle.number<std::uint8_t>());
    } else if (op == Op::kGet4) {
      wanted.try_emplace(pickle.number<std::uint32_t>());
    } else {
      skip_argument(op, pickle);
    }
    Size{.bytes = pickle.position(), .values = wanted.size()}.check();
  }
  may_be_wanted_.resize(kFilterBits);
  for (const auto& entry : wanted) may_be_wanted_[entry.first % kFilterBits] = true;
  wanted_ = std::move(wanted);
}

void Memo::put(std::uint64_t key, const Value& value) {
  size_ = std::max(size_, key + 1);
  if (wanted_) {
    if (!may_be_wanted_[key % kFilterBits]) return;
    if (const auto found = wanted_->find(key); found != wanted_->end()) found->second = value;
    return;
  }
  Size{.values = key}.check();
  all_.resize(size_);
  all_[key] = value;
}

const Value& Memo::at(std::uint64_t key) const {
  if (key >= size_) damaged("the pickle refers to item {}, which it never stored", key);
  return wanted_ ? wanted_->at(key) : all_[key];
}

}  // namespace tensorkeep::pickle
