#pragma once

#include <cstddef>
#include <cstdint>

/// Bounds on what input may ask of us, all well above real use. docs/limits.md gives each by its name, and a test
/// compares the two.
namespace tensorkeep::limits {

// Any checkpoint.

inline constexpr int kNesting = 400;
inline constexpr std::size_t kRank = 32;
/// In one tensor. It leaves room to multiply by any element size.
inline constexpr std::uint64_t kElements = std::uint64_t{1} << 56;
inline constexpr std::size_t kTensors = 1'000'000;
inline constexpr std::size_t kNameBytes = 4096;
/// A JSON header, an index or a configuration.
inline constexpr std::uint64_t kHeaderBytes = 100'000'000;
/// A pickle or a text graph, which may hold arrays.
inline constexpr std::uint64_t kDocumentBytes = std::uint64_t{2} << 30;
/// Values in one tree.
inline constexpr std::uint64_t kValues = 20'000'000;
/// Values take far more room in memory than in a file. So a reader that has built this many counts them all, and only
/// then builds the rest.
inline constexpr std::uint64_t kValuesBeforeCounting = 250'000;
/// Tensor bytes may be this many times the stored bytes (broadcast views, fill values, compression)...
inline constexpr std::uint64_t kExpansionRatio = 1100;
/// ...or this many where Zstandard may have packed zeros...
inline constexpr std::uint64_t kZstdExpansionRatio = 33'000;
/// ...plus this many.
inline constexpr std::uint64_t kExpansionBytes = std::uint64_t{1} << 30;

// One kind of file.

/// Lists, mappings and objects in a pickle.
inline constexpr std::uint64_t kPickleContainers = 5'000'000;
inline constexpr std::uint64_t kPickleOpcodes = 40'000'000;
/// With a copy of each shared part wherever it is named, a pickle may take this many times the memory...
inline constexpr std::uint64_t kSharingRatio = 4;
/// ...plus this much.
inline constexpr std::uint64_t kSharingBytes = std::uint64_t{256} << 20;
/// In one protobuf message.
inline constexpr std::uint64_t kFields = 5'000'000;
inline constexpr std::uint64_t kZipMembers = 2'000'000;
inline constexpr std::uint64_t kZipDirectoryBytes = 200'000'000;
/// Files, folders and extended headers in a tar archive.
inline constexpr std::uint64_t kTarEntries = 100'000;
inline constexpr std::size_t kTarHeaderBytes = 1 << 20;
inline constexpr std::uint32_t kNpyHeaderBytes = 1 << 16;
/// Chunks in one Orbax item or distributed checkpoint, and in one of Orbax's arrays.
inline constexpr std::uint64_t kChunks = 4'000'000;
inline constexpr std::uint64_t kChunksOfArray = 250'000;
/// A file or folder that is put into a step beside its tensors.
inline constexpr std::uint64_t kSideFileBytes = std::uint64_t{1} << 30;

// Logs.

inline constexpr std::size_t kMetricNames = 50'000;
/// Those that are kept, as they could belong to a save.
inline constexpr std::size_t kScores = 5'000'000;
/// Of a file that is held whole, and not streamed.
inline constexpr std::size_t kRecords = 1'000'000;
inline constexpr std::uint64_t kBytesOfLines = std::uint64_t{1} << 30;
/// Values of one log that a report draws, shared among the runs of a sweep. Past it, long curves are thinned out.
inline constexpr std::size_t kReportValues = 1'000'000;
/// A quoted cell of a table may hold line breaks.
inline constexpr std::size_t kLinesOfRow = 200;
inline constexpr int kSqliteValueBytes = 16 << 20;

// Options, speech and text.

/// The rank that an average of LoRAs may be asked for.
inline constexpr std::int64_t kLoraRank = 16'384;
/// For one match of a pattern.
inline constexpr unsigned kMatchSteps = 1'000'000;
/// Ids in a vocabulary or a word table.
inline constexpr std::int64_t kSymbols = 10'000'000;
/// Of a sentence to speak.
inline constexpr std::size_t kSentenceBytes = 5000;

}  // namespace tensorkeep::limits
