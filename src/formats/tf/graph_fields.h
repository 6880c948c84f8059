#pragma once

// Field numbers of TensorFlow's graph messages.

namespace tensorkeep::tf {

// clang-format off
namespace saved_model { inline constexpr int kVersion = 1, kMetaGraphs = 2; }
namespace meta_graph { inline constexpr int kInfo = 1, kGraph = 2, kSaver = 3, kCollections = 4, kSignatures = 5, kAssets = 6, kObjects = 7; }
namespace meta_info { inline constexpr int kTags = 4; }
namespace signature { inline constexpr int kInputs = 1, kOutputs = 2, kMethod = 3; }
namespace saver { inline constexpr int kFileName = 1, kSaveTensor = 2, kRestoreOp = 3, kVersion = 7; }
namespace collection { inline constexpr int kNodeList = 1, kBytesList = 2, kAnyList = 5; }
namespace variable_def { inline constexpr int kName = 1, kInitializer = 2, kSnapshot = 3, kIsResource = 5; }
namespace tensor_info { inline constexpr int kName = 1, kDtype = 2, kShape = 3; }
namespace graph { inline constexpr int kNodes = 1, kLibrary = 2, kVersions = 4; }
namespace library { inline constexpr int kFunctions = 1; }
namespace node { inline constexpr int kName = 1, kOp = 2, kInputs = 3, kAttributes = 5, kFullType = 7; }
namespace attr { inline constexpr int kList = 1, kString = 2, kInt = 3, kFloat = 4, kBool = 5, kType = 6, kShape = 7, kTensor = 8, kFunction = 10, kListFunction = 9; }
namespace function { inline constexpr int kSignature = 1, kNodes = 3, kReturns = 4, kAttributes = 5, kArgumentAttributes = 7, kResourceIds = 8; }
namespace op_def { inline constexpr int kName = 1, kInputs = 2, kOutputs = 3; }
namespace arg_def { inline constexpr int kName = 1, kType = 3, kHandleData = 7, kFullType = 17; }
/// Of a map's entry.
inline constexpr int kKey = 1, kValue = 2;
inline constexpr int kUnknownRank = 3;
// clang-format on

}  // namespace tensorkeep::tf
