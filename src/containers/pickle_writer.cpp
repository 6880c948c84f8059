#include <utf8proc.h>

#include <array>
#include <unordered_map>

#include "containers/json.h"
#include "containers/pickle.h"
#include "containers/pickle_opcodes.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;
using pickle::Op;

std::string utf8_from_latin1(std::string_view bytes) {
  std::string utf8;
  for (const char c : bytes) {
    std::array<utf8proc_uint8_t, 4> encoded{};
    utf8.append(encoded.begin(), encoded.begin() + utf8proc_encode_char(static_cast<std::uint8_t>(c), encoded.data()));
  }
  return utf8;
}

class Pickler {
 public:
  Pickler(const std::function<Value(const Value&)>& pickled_tensor,
          const std::function<bool(const Value&, const Value&)>& same_tensor)
      : pickled_tensor_(pickled_tensor), same_tensor_(same_tensor) {}

  std::string run(const Value& root) {
    emit(Op::kProtocol, std::uint8_t{2});
    write(root);
    emit(Op::kStop);
    return std::move(out_);
  }

 private:
  struct Written {
    Value value;
    std::uint32_t slot;
  };

  template <class... Operands>
  void emit(Op op, Operands... operands) {
    append(out_, op);
    (append(out_, operands), ...);
  }

  void emit_counted(Op op, std::string_view bytes) {
    if (bytes.size() > INT32_MAX) fail("a value of {} is too large for a pickle", human_size(bytes.size()));
    emit(op, static_cast<std::uint32_t>(bytes.size()));
    out_ += bytes;
  }

  void write(const Value& value) {
    switch (value.kind()) {
      case Kind::kNull: emit(Op::kNone); break;
      case Kind::kBool: emit(value.truthy() ? Op::kTrue : Op::kFalse); break;
      case Kind::kInt: write_integer(value.integer()); break;
      case Kind::kFloat: emit(Op::kFloat, __builtin_bswap64(std::bit_cast<std::uint64_t>(value.number()))); break;
      case Kind::kBigInt: write_big_integer(value.str()); break;
      // Python 2's strings may be any bytes.
      case Kind::kString:
        is_utf8(value.str()) ? emit_counted(Op::kString4, value.str()) : write_bytes(value.str());
        break;
      case Kind::kBytes: write_bytes(value.str()); break;
      case Kind::kClass: write_class(value.str()); break;
      case Kind::kBackReference: write_back_reference(value); break;
      default: write_container(value);
    }
  }

  void write_integer(std::int64_t number) {
    if (std::in_range<std::uint8_t>(number)) {
      emit(Op::kInt1, static_cast<std::uint8_t>(number));
    } else if (std::in_range<std::int32_t>(number)) {
      emit(Op::kInt4, static_cast<std::int32_t>(number));
    } else {
      emit(Op::kLong1, std::uint8_t{8}, number);
    }
  }

  void write_big_integer(std::string_view bytes) {
    if (bytes.size() > UINT8_MAX) {
      emit_counted(Op::kLong4, bytes);
    } else {
      emit(Op::kLong1, static_cast<std::uint8_t>(bytes.size()));
      out_ += bytes;
    }
  }

  void write_bytes(std::string_view bytes) {
    write_class("_codecs\nencode");
    emit_counted(Op::kString4, utf8_from_latin1(bytes));
    emit_counted(Op::kString4, "latin1");
    emit(Op::kTuple2);
    emit(Op::kReduce);
  }

  void write_class(const std::string& name) {
    // Protocol 2 cannot name a nested class; Python's own way round is getattr.
    if (const std::size_t dot = name.rfind('.'); dot != std::string::npos && dot > name.find('\n')) {
      write(Value::object(Value::class_named("__builtin__", "getattr"),
                          {Value(Kind::kClass, name.substr(0, dot)), name.substr(dot + 1)}));
      return;
    }
    const auto [known, first_time] = classes_.emplace(name, next_slot_);
    if (!first_time) {
      emit(Op::kGet4, known->second);
      return;
    }
    emit(Op::kGlobal);
    out_ += name + "\n";
    emit(Op::kPut4, next_slot_++);
  }

  void write_back_reference(const Value& reference) {
    const auto found = written_.find(static_cast<std::uint32_t>(reference.integer()));
    if (found == written_.end())
      fail("the checkpoint refers back to a part that is not written\n  hint: use --model-only");
    emit(Op::kGet4, found->second.slot);
  }

  void write_container(const Value& value) {
    const auto earlier = written_.find(value.node().identity);
    if (earlier != written_.end() && same(earlier->second.value, value)) {
      emit(Op::kGet4, earlier->second.slot);
      return;
    }
    if (value.is(Kind::kTensor)) {
      write(pickled_tensor_(value));
    } else {
      start(value);
    }
    if (value.node().identity != 0) {
      written_[value.node().identity] = {value, next_slot_};
      emit(Op::kPut4, next_slot_++);
    }
    if (!value.is(Kind::kTuple) && !value.is(Kind::kTensor)) populate(value);
  }

  void start(const Value& value) {
    if (value.class_name() == kPersistentId) {
      write(value.instance()->arguments.item(0));
      emit(Op::kPersistentId);
    } else if (const Value::Instance* built = value.instance()) {
      write(built->type);
      write(built->arguments);
      emit(built->allocated ? Op::kNewObject : Op::kReduce);
    } else if (value.is(Kind::kTuple)) {
      write_marked(value.items(), Op::kTuple);
    } else {
      emit(value.is(Kind::kList) ? Op::kEmptyList : Op::kEmptyDict);
    }
  }

  void populate(const Value& value) {
    if (!value.items().empty()) write_marked(value.items(), Op::kAppends);
    if (!value.entries().empty()) {
      emit(Op::kMark);
      for (const auto& [key, child] : value.entries()) {
        write(key);
        write(child);
      }
      emit(Op::kSetItems);
    }
    if (value.instance() && !value.instance()->state.is_null()) {
      write(value.instance()->state);
      emit(Op::kBuild);
    }
  }

  void write_marked(const std::vector<Value>& items, Op op) {
    emit(Op::kMark);
    for (const Value& item : items) write(item);
    emit(op);
  }

  /// Whether two copies of one container are still alike, or an edit has set them apart.
  bool same(const Value& a, const Value& b) const {
    if (a.kind() != b.kind() || !a.has_node()) return a == b;
    if (a.is(Kind::kTensor)) return same_tensor_(a, b);
    const auto same_value = [&](const Value& x, const Value& y) { return same(x, y); };
    const auto same_entry = [&](const Value::Entry& x, const Value::Entry& y) {
      return same(x.first, y.first) && same(x.second, y.second);
    };
    if (a.instance() && b.instance() &&
        !(same(a.instance()->arguments, b.instance()->arguments) && same(a.instance()->state, b.instance()->state))) {
      return false;
    }
    return std::ranges::equal(a.items(), b.items(), same_value) &&
           std::ranges::equal(a.entries(), b.entries(), same_entry);
  }

  const std::function<Value(const Value&)>& pickled_tensor_;
  const std::function<bool(const Value&, const Value&)>& same_tensor_;
  std::string out_;
  std::unordered_map<std::uint32_t, Written> written_;
  std::unordered_map<std::string, std::uint32_t> classes_;
  std::uint32_t next_slot_ = 0;
};

}  // namespace

std::string write_pickle(const Value& root, const std::function<Value(const Value&)>& pickled_tensor,
                         const std::function<bool(const Value&, const Value&)>& same_tensor) {
  return Pickler(pickled_tensor, same_tensor).run(root);
}

}  // namespace tensorkeep
