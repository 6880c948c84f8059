#pragma once

#include <cstdint>

namespace tensorkeep::pickle {

// clang-format off
enum class Op : std::uint8_t {
  kMark = '(', kStop = '.', kPop = '0', kPopMark = '1', kDup = '2',
  kNone = 'N', kTrue = 0x88, kFalse = 0x89, kTextInt = 'I', kTextLong = 'L',
  kInt4 = 'J', kInt1 = 'K', kInt2 = 'M', kLong1 = 0x8a, kLong4 = 0x8b, kFloat = 'G',
  kOldString4 = 'T', kOldString1 = 'U', kString1 = 0x8c, kString4 = 'X', kString8 = 0x8d,
  kBytes1 = 'C', kBytes4 = 'B', kBytes8 = 0x8e, kByteArray8 = 0x96,
  kEmptyList = ']', kList = 'l', kAppend = 'a', kAppends = 'e',
  kEmptyTuple = ')', kTuple = 't', kTuple1 = 0x85, kTuple2 = 0x86, kTuple3 = 0x87,
  kEmptyDict = '}', kDict = 'd', kSetItem = 's', kSetItems = 'u',
  kEmptySet = 0x8f, kAddItems = 0x90, kFrozenSet = 0x91,
  kGlobal = 'c', kStackGlobal = 0x93, kReduce = 'R', kBuild = 'b', kNewObject = 0x81, kNewObjectEx = 0x92,
  kOldObject = 'o', kPersistentId = 'Q',
  kGet1 = 'h', kGet4 = 'j', kPut1 = 'q', kPut4 = 'r', kMemoize = 0x94,
  kProtocol = 0x80, kFrame = 0x95, kReadOnlyBuffer = 0x98,
};
// clang-format on

}  // namespace tensorkeep::pickle
