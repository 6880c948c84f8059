// Prints the weights of a model.json, as TF.js decodes them.
const tf = require("@tensorflow/tfjs");
const { artifacts } = require("./tfjs_files");

const { weightData, weightSpecs } = artifacts(process.argv[2]);
const tensors = Object.entries(tf.io.decodeWeights(weightData, weightSpecs));
const described = tensors.map(([name, t]) => [name, { dtype: t.dtype, shape: t.shape, values: [...t.dataSync()] }]);
console.log(JSON.stringify(Object.fromEntries(described)));
