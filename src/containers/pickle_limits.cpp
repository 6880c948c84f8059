#include "containers/pickle_limits.h"

#include "tensorkeep/core/text.h"

namespace tensorkeep::pickle {
namespace {

/// Adds what the reader will make for an opcode. Returns false for the last one, and for one that is unknown.
bool count_opcode(Op op, Size& size) {
  ++size.opcodes;
  switch (op) {
    case Op::kEmptySet:
    case Op::kFrozenSet:
      // An object, its arguments, and the list of its members.
      ++size.containers;
      [[fallthrough]];
    case Op::kByteArray8:
    case Op::kNewObjectEx:
    case Op::kOldObject:
    case Op::kPersistentId:
      // An object and its arguments.
      ++size.containers;
      [[fallthrough]];
    case Op::kEmptyList:
    case Op::kEmptyTuple:
    case Op::kEmptyDict:
    case Op::kList:
    case Op::kDict:
    case Op::kTuple:
    case Op::kTuple1:
    case Op::kTuple2:
    case Op::kTuple3:
    case Op::kReduce:
    case Op::kNewObject: ++size.containers; [[fallthrough]];
    case Op::kNone:
    case Op::kTrue:
    case Op::kFalse:
    case Op::kTextInt:
    case Op::kTextLong:
    case Op::kInt1:
    case Op::kInt2:
    case Op::kInt4:
    case Op::kLong1:
    case Op::kLong4:
    case Op::kFloat:
    case Op::kOldString1:
    case Op::kOldString4:
    case Op::kString1:
    case Op::kString4:
    case Op::kString8:
    case Op::kBytes1:
    case Op::kBytes4:
    case Op::kBytes8:
    case Op::kGlobal:
    case Op::kGet1:
    case Op::kGet4:
    case Op::kDup: ++size.values; return true;
    case Op::kMark:
    case Op::kPop:
    case Op::kPopMark:
    case Op::kAppend:
    case Op::kAppends:
    case Op::kSetItem:
    case Op::kSetItems:
    case Op::kAddItems:
    case Op::kStackGlobal:
    case Op::kBuild:
    case Op::kPut1:
    case Op::kPut4:
    case Op::kMemoize:
    case Op::kProtocol:
    case Op::kFrame:
    case Op::kReadOnlyBuffer: return true;
    default: return false;
  }
}

}  // namespace

void Size::refuse() const {
  if (bytes > limits::kDocumentBytes) fail("the pickle is over the limit of {}", human_size(limits::kDocumentBytes));
  if (values > limits::kValues) fail("the pickle holds more than the limit of {} values", limits::kValues);
  if (containers > limits::kPickleContainers)
    fail("the pickle holds more than the limit of {} lists, mappings and objects", limits::kPickleContainers);
  fail("the pickle has more than the limit of {} opcodes", limits::kPickleOpcodes);
}

void skip_argument(Op op, Cursor& in) {
  switch (op) {
    case Op::kInt1:
    case Op::kGet1:
    case Op::kPut1:
    case Op::kProtocol: return in.skip(1);
    case Op::kInt2: return in.skip(2);
    case Op::kInt4:
    case Op::kGet4:
    case Op::kPut4: return in.skip(4);
    case Op::kFloat:
    case Op::kFrame: return in.skip(8);
    case Op::kLong1:
    case Op::kOldString1:
    case Op::kString1:
    case Op::kBytes1: return in.skip(in.number<std::uint8_t>());
    case Op::kLong4:
    case Op::kOldString4:
    case Op::kString4:
    case Op::kBytes4: return in.skip(in.number<std::uint32_t>());
    case Op::kString8:
    case Op::kBytes8:
    case Op::kByteArray8: return in.skip(in.number<std::uint64_t>());
    case Op::kGlobal: in.line(limits::kNameBytes); [[fallthrough]];
    case Op::kTextInt:
    case Op::kTextLong: in.line(limits::kNameBytes); return;
    default: return;
  }
}

void check_size(Cursor pickle) {
  constexpr std::uint64_t kMostContainersOfOpcode = 3;
  if (pickle.remaining() <= limits::kPickleContainers / kMostContainersOfOpcode) return;
  const std::uint64_t start = pickle.position();
  Size size;
  try {
    for (Op op = pickle.number<Op>(); count_opcode(op, size); op = pickle.number<Op>()) {
      skip_argument(op, pickle);
      size.bytes = pickle.position() - start;
      size.check();
    }
  } catch (const DamagedError&) {  // NOLINT(bugprone-empty-catch): the reader will meet it too.
  }
}

}  // namespace tensorkeep::pickle
