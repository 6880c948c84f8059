#include "io/content_hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/simd.h"
#include "io/hash_avx2.h"
#include "tensorkeep/core/parallel.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep {
namespace {

constexpr std::size_t kHashedBlock = std::size_t{1} << 20;

XXH128_canonical_t digest_of(ByteView bytes) {
  XXH128_canonical_t digest;
  if (simd_level() < Simd::kAvx2) {
    XXH128_canonicalFromHash(&digest, XXH3_128bits(bytes.data(), bytes.size()));
  } else {
    xxh128_with_avx2(bytes.data(), bytes.size(), &digest);
  }
  return digest;
}

}  // namespace

std::string hash_of(ByteView bytes) {
  const XXH128_canonical_t digest = digest_of(bytes);
  return hex(chars_of(std::as_bytes(std::span(digest.digest))));
}

void ContentHashes::take(const std::vector<SourcePtr>& sources) {
  std::vector<SourcePtr> fresh;
  std::vector<Workload> workloads;
  std::vector<std::vector<XXH128_canonical_t>> digests;
  for (const SourcePtr& source : sources) {
    const auto* snapshot = dynamic_cast<const Snapshot*>(source.get());
    const auto [known, is_new] = hashes_.try_emplace(source, snapshot ? snapshot->hash() : "");
    if (!is_new || !known->second.empty()) continue;
    fresh.push_back(source);
    workloads.push_back({source->size(), source->access()});
    digests.emplace_back((source->size() + kHashedBlock - 1) / kHashedBlock);
  }
  for_each_range(workloads, {}, [&](std::size_t i, std::uint64_t start, std::size_t length) {
    const std::byte* memory = fresh[i]->resident();
    const std::string read = memory ? "" : read_range(*fresh[i], start, length);
    const ByteView range = memory ? ByteView(memory + start, length) : bytes_of(read);
    for_each_block(length, kHashedBlock, [&](std::uint64_t at, std::size_t size) {
      digests[i][(start + at) / kHashedBlock] = digest_of(range.subspan(at, size));
    });
  });
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    fresh[i]->verify();
    hashes_[fresh[i]] = hash_of(std::as_bytes(std::span(digests[i])));
    if (const auto* snapshot = dynamic_cast<const Snapshot*>(fresh[i].get())) snapshot->hash_ = hashes_[fresh[i]];
  }
}

std::string ContentHashes::of(const SourcePtr& source) const {
  const auto found = hashes_.find(source);
  return found == hashes_.end() ? "" : found->second;
}

}  // namespace tensorkeep
