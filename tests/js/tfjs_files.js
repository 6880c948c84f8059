const fs = require("fs");
const path = require("path");

// What a browser would fetch for a model.json.
exports.artifacts = (file) => {
  const { modelTopology, weightsManifest } = JSON.parse(fs.readFileSync(file));
  const shards = weightsManifest.flatMap((group) => group.paths);
  const data = Buffer.concat(shards.map((shard) => fs.readFileSync(path.join(path.dirname(file), shard))));
  return {
    modelTopology,
    weightSpecs: weightsManifest.flatMap((group) => group.weights),
    weightData: data.buffer.slice(data.byteOffset, data.byteOffset + data.length),
  };
};
