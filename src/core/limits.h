#pragma once

#include <cstddef>
#include <cstdint>

/// Bounds on what a file may ask of us, all well above real use. docs/formats.md lists them.
namespace tensorkeep::limits {

inline constexpr int kNesting = 400;
inline constexpr std::size_t kRank = 32;
inline constexpr std::size_t kTensors = 1'000'000;
inline constexpr std::size_t kNameBytes = 4096;
/// A JSON header, an index or a configuration.
inline constexpr std::uint64_t kHeaderBytes = 100'000'000;
/// A pickle or a text graph, which may hold arrays.
inline constexpr std::uint64_t kDocumentBytes = std::uint64_t{2} << 30;
/// A file or folder that is put into a step beside its tensors.
inline constexpr std::uint64_t kSideFileBytes = std::uint64_t{1} << 30;
/// Values in one tree.
inline constexpr std::uint64_t kValues = 20'000'000;
/// Chunks in one Orbax item or distributed checkpoint, and in one of Orbax's arrays.
inline constexpr std::uint64_t kChunks = 4'000'000;
inline constexpr std::uint64_t kChunksOfArray = 250'000;
/// Files, folders and extended headers in a tar archive.
inline constexpr std::uint64_t kTarEntries = 100'000;
/// Values that a report draws of one log, shared among the runs of a sweep. Past it, long curves are thinned out.
inline constexpr std::size_t kReportValues = 1'000'000;
/// The rank that an average of LoRAs may be asked for.
inline constexpr std::int64_t kLoraRank = 16'384;
/// Tensor bytes may be this many times the stored bytes (broadcast views, fill values, compression)...
inline constexpr std::uint64_t kExpansionRatio = 1100;
/// ...or this many where Zstandard may have packed zeros...
inline constexpr std::uint64_t kZstdExpansionRatio = 33'000;
/// ...plus this many.
inline constexpr std::uint64_t kExpansionBytes = std::uint64_t{1} << 30;

}  // namespace tensorkeep::limits
