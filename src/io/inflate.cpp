#include "io/inflate.h"

#include <zlib.h>

#include <utility>

#include "core/limits.h"
#include "io/decompressed.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr int kRawDeflate = -MAX_WBITS;
constexpr int kGzip = 16 + MAX_WBITS;

class Inflater final : public Decompressor {
 public:
  Inflater(const Source& compressed, int wrapping) : compressed_(compressed), wrapping_(wrapping) {
    if (inflateInit2(&stream_, wrapping) != Z_OK) throw std::bad_alloc();
  }
  ~Inflater() override { inflateEnd(&stream_); }

  std::size_t read(ByteSpan out) override {
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = static_cast<uInt>(out.size());
    while (stream_.avail_out > 0 && !ended_) {
      if (stream_.avail_in == 0) refill();
      const int status = inflate(&stream_, Z_NO_FLUSH);
      if (status == Z_STREAM_END) {
        // A gzip file may be several, one after another.
        ended_ = wrapping_ == kRawDeflate || (stream_.avail_in == 0 && consumed_ == compressed_.size());
        inflateReset(&stream_);
      } else if (status != Z_OK) {
        damaged("the compressed data is damaged: {}", stream_.msg ? stream_.msg : "it is cut short");
      }
    }
    return out.size() - stream_.avail_out;
  }

 private:
  void refill() {
    const std::size_t count = std::min<std::uint64_t>(input_.size(), compressed_.size() - consumed_);
    compressed_.read(consumed_, input_.first(count));
    consumed_ += count;
    stream_.next_in = input_.as<Bytef>();
    stream_.avail_in = static_cast<uInt>(count);
  }

  const Source& compressed_;
  int wrapping_;
  z_stream stream_{};
  Buffer input_{kBlockBytes / 2};
  std::uint64_t consumed_ = 0;
  bool ended_ = false;
};

}  // namespace

SourcePtr inflated(SourcePtr compressed, std::uint64_t size) {
  if (size / limits::kExpansionRatio > compressed->size()) {
    damaged("{} compressed bytes cannot hold {} bytes", compressed->size(), size);
  }
  return decompressed(std::move(compressed), size,
                      [](const Source& stream) { return std::make_unique<Inflater>(stream, kRawDeflate); });
}

bool is_gzipped(const Source& file) { return file.size() >= 2 && read_range(file, 0, 2) == "\x1f\x8b"; }

void read_unzipped(const Source& file, const std::function<void(std::string_view)>& on_block) {
  const Buffer block(kBlockBytes);
  if (is_gzipped(file)) {
    Inflater inflater(file, kGzip);
    while (const std::size_t size = inflater.read(block.first(kBlockBytes))) on_block(chars_of(block.first(size)));
  } else {
    for_each_block(file.size(), kBlockBytes, [&](std::uint64_t at, std::size_t size) {
      file.read(at, block.first(size));
      on_block(chars_of(block.first(size)));
    });
  }
}

SourcePtr gunzipped(SourcePtr file) {
  if (!is_gzipped(*file)) return file;
  std::string content;
  read_unzipped(*file, [&](std::string_view block) {
    if (content.append(block).size() > limits::kDocumentBytes)
      fail("it unpacks to more than the limit of {}\n  hint: unpack it first", human_size(limits::kDocumentBytes));
  });
  return memory_source(std::move(content));
}

}  // namespace tensorkeep
