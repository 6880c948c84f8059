#include "containers/msgpack.h"

#include <utility>

#include "core/limits.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

using Kind = Value::Kind;

// The first type byte of each family. Wider members follow it, each twice the one before.
constexpr int kFixMap = 0x80, kFixList = 0x90, kFixString = 0xa0, kNil = 0xc0, kFalse = 0xc2, kTrue = 0xc3;
constexpr int kBytes8 = 0xc4, kExtension8 = 0xc7, kFloat32 = 0xca, kFloat64 = 0xcb, kUnsigned8 = 0xcc, kSigned8 = 0xd0;
constexpr int kFixExtension1 = 0xd4, kString8 = 0xd9, kList16 = 0xdc, kMap16 = 0xde, kNegativeFix = 0xe0;

std::uint64_t big_endian(Cursor& in, int width) {
  std::uint64_t value = 0;
  for (const char byte : in.take(width)) value = value << 8 | static_cast<std::uint8_t>(byte);
  return value;
}

std::string typed(int type, std::uint64_t value, int width) {
  std::string bytes(1, static_cast<char>(type));
  for (int i = width - 1; i >= 0; --i) bytes += static_cast<char>(value >> (8 * i));
  return bytes;
}

std::string sized(int type_for_32_bits, std::uint64_t size) {
  if (size > UINT32_MAX) fail("a value of {} is too large for msgpack", human_size(size));
  return typed(type_for_32_bits, size, 4);
}

class Reader {
 public:
  Reader(Cursor& in, const ReadExtension& read_extension) : in_(in), start_(in), read_extension_(read_extension) {}

  Value read(int depth) {
    if (depth > limits::kNesting) fail("the msgpack nests deeper than the limit of {}", limits::kNesting);
    if (++count_ > limits::kValues) fail("the msgpack holds more than the limit of {} values", limits::kValues);
    if (builds_ && count_ == limits::kValuesBeforeCounting) count_all();
    const int type = in_.number<std::uint8_t>();
    if (type < kFixMap || type >= kNegativeFix) return static_cast<std::int8_t>(type);
    if (type < kFixList) return map(type - kFixMap, depth);
    if (type < kFixString) return list(type - kFixList, depth);
    if (type < kNil) return content(Kind::kString, type - kFixString);
    if (type == kNil) return {};
    if (type == kFalse || type == kTrue) return type == kTrue;
    if (type >= kMap16) return map(big_endian(in_, 2 << (type - kMap16)), depth);
    if (type >= kList16) return list(big_endian(in_, 2 << (type - kList16)), depth);
    if (type >= kString8) return content(Kind::kString, big_endian(in_, 1 << (type - kString8)));
    if (type >= kFixExtension1) return extension(1 << (type - kFixExtension1));
    if (type >= kSigned8) return signed_integer(1 << (type - kSigned8));
    if (type >= kUnsigned8) return unsigned_integer(big_endian(in_, 1 << (type - kUnsigned8)));
    if (type == kFloat64) return std::bit_cast<double>(big_endian(in_, 8));
    if (type == kFloat32) return double{std::bit_cast<float>(static_cast<std::uint32_t>(big_endian(in_, 4)))};
    if (type >= kExtension8) return extension(big_endian(in_, 1 << (type - kExtension8)));
    if (type >= kBytes8) return content(Kind::kBytes, big_endian(in_, 1 << (type - kBytes8)));
    damaged("malformed msgpack at byte {}", in_.position() - 1);
  }

 private:
  /// Reads from the start, keeping nothing, to see whether the whole is within the limits.
  void count_all() const {
    Cursor in = start_;
    Reader counter(in, read_extension_);
    counter.builds_ = false;
    counter.read(0);
  }

  Value content(Kind kind, std::uint64_t size) {
    if (builds_) return {kind, std::string(in_.take(size))};
    in_.skip(size);
    return {};
  }

  Value signed_integer(int width) {
    const int unused = 64 - 8 * width;
    return static_cast<std::int64_t>(big_endian(in_, width) << unused) >> unused;
  }

  static Value unsigned_integer(std::uint64_t value) {
    if (value <= INT64_MAX) return value;
    std::string bytes;
    append(bytes, value);
    return {Kind::kBigInt, bytes + '\0'};
  }

  Value list(std::uint64_t size, int depth) {
    Value result = Value::list();
    for (; size > 0; --size) {
      Value item = read(depth + 1);
      if (builds_) result.push_back(std::move(item));
    }
    return result;
  }

  Value map(std::uint64_t size, int depth) {
    Value result = Value::map();
    for (; size > 0; --size) {
      Value key = read(depth + 1);
      Value child = read(depth + 1);
      if (builds_) result.add(std::move(key), std::move(child));
    }
    return result;
  }

  Value extension(std::uint64_t size) {
    if (!read_extension_) damaged("unexpected msgpack extension at byte {}", in_.position());
    const int type = in_.number<std::uint8_t>();
    if (++extensions_ > limits::kTensors) fail("the msgpack holds more than the limit of {} arrays", limits::kTensors);
    const SourcePtr payload = in_.take_lazily(size);
    return builds_ ? read_extension_(type, payload) : Value();
  }

  Cursor& in_;
  Cursor start_;
  const ReadExtension& read_extension_;
  bool builds_ = true;
  std::uint64_t count_ = 0;
  std::uint64_t extensions_ = 0;
};

class Writer {
 public:
  Writer(Layout& out, const std::function<void(const Value&)>& write_tensor) : out_(out), write_tensor_(write_tensor) {}

  void write(const Value& value) {
    switch (value.kind()) {
      case Kind::kNull: pending_ += typed(kNil, 0, 0); break;
      case Kind::kBool: pending_ += typed(value.truthy() ? kTrue : kFalse, 0, 0); break;
      case Kind::kInt: write_integer(value.integer()); break;
      case Kind::kFloat: pending_ += typed(kFloat64, std::bit_cast<std::uint64_t>(value.number()), 8); break;
      case Kind::kString: (pending_ += header(kFixString, 32, kString8 + 2, value.str().size())) += value.str(); break;
      case Kind::kBytes: (pending_ += msgpack_bytes_header(value.str().size())) += value.str(); break;
      case Kind::kList:
      case Kind::kTuple:
        pending_ += header(kFixList, 16, kList16 + 1, value.items().size());
        for (const Value& item : value.items()) write(item);
        break;
      case Kind::kMap:
        pending_ += header(kFixMap, 16, kMap16 + 1, value.entries().size());
        for (const auto& [key, child] : value.entries()) {
          write(key);
          write(child);
        }
        break;
      case Kind::kTensor:
        flush();
        write_tensor_(value);
        break;
      default:
        if (!value.is(Kind::kBigInt) || value.str().size() != 9 || value.str()[8] != 0) {
          fail("msgpack cannot hold an integer of more than 64 bits\n  hint: use --model-only");
        }
        pending_ += typed(kUnsigned8 + 3, load<std::uint64_t>(value.str().data()), 8);
    }
  }

  void flush() { out_.add(std::exchange(pending_, {})); }

 private:
  static std::string header(int fix_type, std::size_t fix_limit, int type_for_32_bits, std::size_t size) {
    return size < fix_limit ? typed(fix_type + static_cast<int>(size), 0, 0) : sized(type_for_32_bits, size);
  }

  void write_integer(std::int64_t number) {
    pending_ +=
        number >= 0 && number < kFixMap ? typed(static_cast<int>(number), 0, 0) : typed(kSigned8 + 3, number, 8);
  }

  Layout& out_;
  const std::function<void(const Value&)>& write_tensor_;
  std::string pending_;
};

}  // namespace

Value read_msgpack(Cursor& in, const ReadExtension& read_extension) { return Reader(in, read_extension).read(0); }

SourcePtr read_msgpack_bytes(Cursor& in) {
  const int type = in.number<std::uint8_t>();
  if (type < kBytes8 || type >= kExtension8) damaged("expected msgpack bytes at byte {}", in.position() - 1);
  return in.take_lazily(big_endian(in, 1 << (type - kBytes8)));
}

void write_msgpack(const Value& value, Layout& out, const std::function<void(const Value&)>& write_tensor) {
  Writer writer(out, write_tensor);
  writer.write(value);
  writer.flush();
}

std::string to_msgpack(const Value& value) {
  Layout out;
  write_msgpack(value, out);
  return read_all(*out.as_source());
}

std::string msgpack_bytes_header(std::uint64_t size) { return sized(kBytes8 + 2, size); }

std::string msgpack_extension_header(int type, std::uint64_t size) {
  return sized(kExtension8 + 2, size) + static_cast<char>(type);
}

}  // namespace tensorkeep
