#include "containers/pickle.h"
#include "containers/pickle_limits.h"
#include "containers/pickle_memo.h"
#include "containers/pickle_opcodes.h"
#include "containers/pickle_untangler.h"
#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;
using pickle::Op;
using pickle::Untangler;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

Value integer_from(std::string_view bytes) {
  if (bytes.size() > 8) return {Kind::kBigInt, std::string(bytes)};
  std::string extended(bytes);
  extended.resize(8, !bytes.empty() && (bytes.back() & 0x80) ? '\xff' : '\0');
  return load<std::int64_t>(extended.data());
}

/// Protocol 2 has no bytes: Python writes them as text, and a call that encodes it as Latin-1.
std::string latin1_from_utf8(std::string_view utf8) {
  std::string bytes;
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const auto lead = static_cast<uint8_t>(utf8[i]);
    if (lead >= 0x80 && ((lead & 0xfe) != 0xc2 || i + 1 == utf8.size()))
      damaged("the pickle holds bytes that are not Latin-1");
    bytes += lead < 0x80 ? utf8[i] : static_cast<char>((lead << 6) | (utf8[++i] & 0x3f));
  }
  return bytes;
}

class Machine {
 public:
  Machine(Cursor& cursor, BorrowedBytes borrowed_bytes) : in_(cursor), untangler_(std::move(borrowed_bytes)) {}
  Machine(Cursor& cursor, RecordTaker taker) : in_(cursor), memo_(cursor), taker_(std::move(taker)) {}
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  /// Empties every container that is not in the result, so that no cycle or long chain troubles the destructors.
  ~Machine() {
    for (const Value& container : containers_) {
      Value::Node& node = container.node();
      if (!succeeded_ || node.identity == 0) node = {};
      node.identity &= ~Untangler::kReached;
    }
  }

  Value run() {
    const uint64_t start = in_.position();
    for (Op op = in_.number<Op>(); op != Op::kStop; op = in_.number<Op>()) {
      size_since(start).check();
      ++steps_;
      if (!push_scalar(op) && !build_container(op) && !build_object(op) && !shuffle(op)) {
        damaged("the pickle has an unknown opcode 0x{:02x} at byte {}", static_cast<unsigned>(op), in_.position() - 1);
      }
    }
    Value root = pop();
    pickle::Size stored = size_since(start);
    // No opcode makes more than one value.
    stored.values = steps_;
    untangler_.untangle(root, stored);
    succeeded_ = true;
    return root;
  }

 private:
  pickle::Size size_since(uint64_t start) const {
    return {.bytes = in_.position() - start, .opcodes = steps_, .containers = containers_.size()};
  }

  /// A call may copy its argument, and a pickle may make the same call over and over.
  void count_copy(uint64_t bytes) {
    copied_ += bytes;
    if (copied_ > limits::kSharingRatio * in_.position() + limits::kSharingBytes) {
      fail("the pickle's shared arguments expand past the limit: {} times its size, plus {}", limits::kSharingRatio,
           human_size(limits::kSharingBytes));
    }
  }

  template <class Length>
  std::string_view counted() {
    const uint64_t size = in_.number<Length>();
    if (size > limits::kDocumentBytes)
      damaged("the pickle holds a string of {} bytes; the limit is {}", size, limits::kDocumentBytes);
    return in_.take(size);
  }

  bool push_scalar(Op op) {
    switch (op) {
      case Op::kNone: return push({});
      case Op::kTrue: return push(true);
      case Op::kFalse: return push(false);
      case Op::kInt1: return push(in_.number<uint8_t>());
      case Op::kInt2: return push(in_.number<std::uint16_t>());
      case Op::kInt4: return push(in_.number<std::int32_t>());
      case Op::kLong1: return push(integer_from(counted<uint8_t>()));
      case Op::kLong4: return push(integer_from(counted<uint32_t>()));
      case Op::kTextInt:
      case Op::kTextLong: return push(text_integer());
      case Op::kFloat: return push(std::bit_cast<double>(__builtin_bswap64(in_.number<uint64_t>())));
      case Op::kOldString1:
      case Op::kString1: return push(counted<uint8_t>());
      case Op::kOldString4:
      case Op::kString4: return push(counted<uint32_t>());
      case Op::kString8: return push(counted<uint64_t>());
      case Op::kBytes1: return push(Value::bytes(std::string(counted<uint8_t>())));
      case Op::kBytes4: return push(Value::bytes(std::string(counted<uint32_t>())));
      case Op::kBytes8: return push(Value::bytes(std::string(counted<uint64_t>())));
      default: return false;
    }
  }

  Value text_integer() {
    std::string digits = in_.line(30);
    if (digits == "00" || digits == "01") return digits == "01";
    if (digits.ends_with('L')) digits.pop_back();
    const auto number = parse_int(digits);
    if (!number) damaged("the pickle holds the malformed integer {}", quote(digits));
    return *number;
  }

  bool build_container(Op op) {
    switch (op) {
      case Op::kEmptyList: return push(kept(Value::list()));
      case Op::kEmptyTuple: return push(kept(Value::tuple()));
      case Op::kEmptyDict: return push(kept(Value::map()));
      case Op::kList: return push(kept(Value::list(pop_to_mark())));
      case Op::kTuple: return push(kept(Value::tuple(pop_to_mark())));
      case Op::kTuple1: return push(kept(Value::tuple(pop(1))));
      case Op::kTuple2: return push(kept(Value::tuple(pop(2))));
      case Op::kTuple3: return push(kept(Value::tuple(pop(3))));
      case Op::kAppend: return extend(pop(1));
      case Op::kAppends: return extend(pop_to_mark());
      case Op::kSetItem: return set_items(pop(2));
      case Op::kSetItems: return set_items(pop_to_mark());
      case Op::kDict: {
        auto pairs = pop_to_mark();
        return push(kept(Value::map())) && set_items(std::move(pairs));
      }
      case Op::kEmptySet: return push(builtin("set", kept(Value::list())));
      case Op::kFrozenSet: return push(builtin("frozenset", kept(Value::list(pop_to_mark()))));
      case Op::kByteArray8: return push(builtin("bytearray", Value::bytes(std::string(counted<uint64_t>()))));
      case Op::kAddItems: {
        const auto members = pop_to_mark();
        for (const Value& member : members) instance_of(top()).arguments.item(0).push_back(member);
        return true;
      }
      default: return false;
    }
  }

  bool build_object(Op op) {
    switch (op) {
      case Op::kGlobal: {
        const std::string module = in_.line(limits::kNameBytes);
        return push(Value::class_named(module, in_.line(limits::kNameBytes)));
      }
      case Op::kStackGlobal: {
        const auto names = pop(2);
        for (const Value& name : names) {
          if (name.str().size() > limits::kNameBytes || contains(name.str(), "\n"))
            damaged("the pickle has a malformed class name");
        }
        return push(Value::class_named(names[0].str(), names[1].str()));
      }
      case Op::kReduce:
      case Op::kNewObject: {
        const Value arguments = pop();
        return push(call(pop(), arguments, op == Op::kNewObject));
      }
      case Op::kNewObjectEx:
        return push(call(Value::class_named("copyreg", "__newobj_ex__"), kept(Value::tuple(pop(3))), false));
      case Op::kOldObject: {
        const Value parts = kept(Value::tuple(pop_to_mark()));
        const Value type = parts.item(0);  // NOLINT(performance-unnecessary-copy-initialization): it is erased next.
        parts.node().items.erase(parts.node().items.begin());
        return push(call(type, parts, true));
      }
      case Op::kBuild: {
        Value state = pop();
        instance_of(top()).state = std::move(state);
        if (auto plain = taker_.object ? taker_.object(top()) : std::nullopt) {
          stack_.back() = std::move(*plain);
          free_taken_records();
        }
        return true;
      }
      case Op::kPersistentId: {
        const Value id = kept(persistent_id(pop()));
        kept(instance_of(id).arguments);
        return push(id);
      }
      default: return false;
    }
  }

  bool shuffle(Op op) {
    switch (op) {
      case Op::kProtocol:
        if (const auto protocol = in_.number<uint8_t>(); protocol > 5)
          fail("pickle protocol {} is not supported", protocol);
        return true;
      case Op::kFrame: in_.skip(8); return true;
      case Op::kReadOnlyBuffer: return true;
      case Op::kMark: marks_.push_back(stack_.size()); return true;
      case Op::kPop: pop(); return true;
      case Op::kPopMark: pop_to_mark(); return true;
      case Op::kDup: return push_again(top());
      case Op::kPut1: return remember(in_.number<uint8_t>());
      case Op::kPut4: return remember(in_.number<uint32_t>());
      case Op::kMemoize: return remember(memo_.size());
      case Op::kGet1: return recall(in_.number<uint8_t>());
      case Op::kGet4: return recall(in_.number<uint32_t>());
      default: return false;
    }
  }

  Value call(const Value& type, const Value& arguments, bool allocated) {
    if (!arguments.is(Kind::kTuple)) damaged("the pickle calls something with arguments that are not a tuple");
    const std::string_view name = type.is(Kind::kClass) ? std::string_view(type.str()) : "";
    const auto& given = arguments.items();
    if (name == "_codecs\nencode" && given.size() == 2 && given[1].str_or("") == "latin1") {
      count_copy(given[0].str().size());
      return Value::bytes(latin1_from_utf8(given[0].str()));
    }
    if ((name == "__builtin__\nbytes" || name == "builtins\nbytes") && given.empty()) return Value::bytes("");
    const bool is_map = name == "collections\nOrderedDict" || name == "collections\ndefaultdict";
    Value made =
        kept({is_map ? Kind::kMap : Kind::kObject,
              Value::Node{.instance = Value::Instance{.type = type, .arguments = arguments, .allocated = allocated}}});
    // Python 2 passed an OrderedDict its items.
    if (name == "collections\nOrderedDict" && given.size() == 1) {
      count_copy(sizeof(Value::Entry) * given[0].items().size());
      for (const Value& pair : given[0].items()) {
        made.add(pair.item(0), pair.item(1));
        for (const Value& part : pair.items()) untangler_.may_be_shared(part);
      }
      instance_of(made).arguments = kept(Value::tuple());
    }
    return made;
  }

  Value builtin(std::string_view name, Value argument) {
    return call(Value::class_named("__builtin__", name), kept(Value::tuple({std::move(argument)})), false);
  }

  static Value::Instance& instance_of(const Value& object) {
    auto& instance = object.node().instance;
    if (!instance) damaged("the pickle gives state to something that is not an object");
    return *instance;
  }

  bool extend(const std::vector<Value>& items) {
    if (!top().is(Kind::kList) && !top().is(Kind::kObject))
      damaged("the pickle appends to something that is not a list");
    for (const Value& item : items) top().push_back(item);
    return true;
  }

  bool set_items(std::vector<Value> pairs) {
    if (pairs.size() % 2 || (!top().is(Kind::kMap) && !top().is(Kind::kObject)))
      damaged("the pickle has a malformed mapping");
    std::vector<Value::Entry>& entries = top().node().entries;
    if (entries.empty()) entries.reserve(pairs.size() / 2);
    bool has_taken = false;
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      if (taker_.entry && pairs[i].is(Kind::kObject) && taker_.entry(pairs[i], pairs[i + 1])) {
        has_taken = true;
      } else {
        entries.emplace_back(std::move(pairs[i]), std::move(pairs[i + 1]));
      }
    }
    pairs.clear();
    if (has_taken) free_taken_records();
    return true;
  }

  bool remember(uint64_t key) {
    // Python numbers its memo from 0 or 1, without gaps, so no key is larger than the pickle.
    if (key > in_.position() + 256) damaged("the pickle stores item {} at byte {}", key, in_.position());
    memo_.put(key, top());
    return true;
  }

  bool recall(uint64_t key) { return push_again(memo_.at(key)); }

  /// Of the containers that were made since the last call, each is freed once nothing else holds it.
  void free_taken_records() {
    const std::size_t before = containers_.size();
    // A record is shallow. What is deeper is left, as it could cost a pass for each level.
    constexpr int kPasses = 5;
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto first = containers_.begin() + static_cast<std::ptrdiff_t>(containers_swept_);
      for (Value& container : std::ranges::subrange(first, containers_.end())) {
        if (!container.is_shared()) container = {};
      }
      const auto freed = std::ranges::remove_if(first, containers_.end(), &Value::is_null);
      if (freed.empty()) break;
      containers_.erase(freed.begin(), freed.end());
    }
    containers_swept_ = containers_.size();
    constexpr uint64_t kStepsOfContainer = 16;
    steps_ -= std::min(steps_ - steps_at_last_sweep_, kStepsOfContainer * (before - containers_.size()));
    steps_at_last_sweep_ = steps_;
  }

  Value kept(Value container) { return containers_.emplace_back(std::move(container)); }

  bool push(Value value) {
    stack_.push_back(std::move(value));
    return true;
  }

  bool push_again(const Value& value) {
    untangler_.may_be_shared(value);
    return push(value);
  }

  void need(std::size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back()))
      damaged("the pickle is malformed before byte {}", in_.position());
  }

  const Value& top() const {
    need(1);
    return stack_.back();
  }

  Value pop() {
    need(1);
    Value value = std::move(stack_.back());
    stack_.pop_back();
    return value;
  }

  std::vector<Value> pop(std::size_t count) {
    need(count);
    std::vector<Value> values(std::make_move_iterator(stack_.end() - static_cast<std::ptrdiff_t>(count)),
                              std::make_move_iterator(stack_.end()));
    stack_.resize(stack_.size() - count);
    return values;
  }

  std::vector<Value> pop_to_mark() {
    if (marks_.empty()) damaged("the pickle is malformed before byte {}", in_.position());
    auto values = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return values;
  }

  Cursor& in_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  pickle::Memo memo_;
  RecordTaker taker_;
  /// Those that may have left something in memory.
  uint64_t steps_ = 0;
  uint64_t steps_at_last_sweep_ = 0;
  std::vector<Value> containers_;
  std::size_t containers_swept_ = 0;
  uint64_t copied_ = 0;
  Untangler untangler_;
  bool succeeded_ = false;
};

}  // namespace

Value persistent_id(Value id) { return Value::object(Value::class_named("pickle", "persistent id"), {std::move(id)}); }

Value read_pickle(Cursor& cursor, const BorrowedBytes& borrowed_bytes) {
  pickle::check_size(cursor);
  return Machine(cursor, borrowed_bytes).run();
}

Value read_pickle(const SourcePtr& pickle, const RecordTaker& taker) {
  Cursor cursor(pickle);
  return Machine(cursor, taker).run();
}

}  // namespace tensorkeep
