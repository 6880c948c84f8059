// Loads the layers model in each folder, and prints what it predicts for that folder's inputs.json.
const fs = require("fs");
const tf = require("@tensorflow/tfjs");
const { artifacts } = require("./tfjs_files");

async function predict(folder) {
  const model = await tf.loadLayersModel(tf.io.fromMemory(artifacts(`${folder}/model.json`)));
  const given = JSON.parse(fs.readFileSync(`${folder}/inputs.json`));
  const inputs = given.map((values, i) => tf.tensor(values, undefined, model.inputs[i].dtype));
  return [model.predict(inputs.length > 1 ? inputs : inputs[0])].flat().map((output) => output.arraySync());
}

(async () => {
  const results = {};
  for (const folder of process.argv.slice(2)) results[folder] = await predict(folder).catch(String);
  console.log(JSON.stringify(results));
})();
