#include "io/zstd_frames.h"

#include <zstd.h>

#include "io/decompressed.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

class ZstdStream final : public Decompressor {
 public:
  explicit ZstdStream(const Source& frames)
      : frames_(frames), buffer_(std::min<std::uint64_t>(frames.size(), 2 * kBlockBytes)) {
    if (!context_) throw std::bad_alloc();
  }

  std::size_t read(ByteSpan out) override {
    ZSTD_outBuffer output{out.data(), out.size(), 0};
    while (output.pos < output.size) {
      if (input_.pos == input_.size) refill();
      const bool has_input = input_.pos < input_.size;
      if (!has_input && is_between_frames_) break;
      const std::size_t before = output.pos;
      const std::size_t status = ZSTD_decompressStream(context_.get(), &output, &input_);
      if (ZSTD_isError(status)) damaged("the compressed data is damaged: {}", ZSTD_getErrorName(status));
      is_between_frames_ = status == 0;
      if (!has_input && !is_between_frames_ && output.pos == before) damaged("the compressed data is cut short");
    }
    return output.pos;
  }

  void finish() override {
    std::byte more{};
    if (read({&more, 1}) > 0) damaged("the compressed data holds more than its shape needs");
  }

 private:
  void refill() {
    const std::size_t count = std::min<std::uint64_t>(buffer_.size(), frames_.size() - consumed_);
    frames_.read(consumed_, buffer_.first(count));
    consumed_ += count;
    input_ = {buffer_.data(), count, 0};
  }

  const Source& frames_;
  Buffer buffer_;
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context_{ZSTD_createDCtx(), &ZSTD_freeDCtx};
  ZSTD_inBuffer input_{};
  std::uint64_t consumed_ = 0;
  bool is_between_frames_ = true;
};

}  // namespace

SourcePtr from_zstd(SourcePtr frames, std::uint64_t size) {
  return decompressed(std::move(frames), size,
                      [](const Source& stored) { return std::make_unique<ZstdStream>(stored); });
}

std::string read_all_zstd(const Source& frames, std::uint64_t limit) {
  ZstdStream stream(frames);
  const Buffer block(kBlockBytes);
  std::string content;
  while (const std::size_t size = stream.read(block.first(kBlockBytes))) {
    if (content.append(chars_of(block.first(size))).size() > limit)
      fail("it unpacks to more than the limit of {}", human_size(limit));
  }
  return content;
}

}  // namespace tensorkeep
