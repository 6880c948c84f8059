#include <numeric>

#include "inference/networks/steps.h"
#include "tensorkeep/core/parallel.h"

namespace tensorkeep {
namespace {

constexpr std::string_view kPast = "past_key_values";
constexpr std::string_view kPresent = "present";

/// Starting a thread costs about as much as a few rows.
std::size_t workers_for(std::size_t rows) { return std::min(core_count(), 1 + rows / 16); }

/// Each prefix lies in a slot, which is a row of every cached tensor. A prefix takes over its parent's slot where it
/// can, so that a step copies only the rows of the beam that have branched.
class CachingDecoder {
 public:
  CachingDecoder(const Networks& networks, std::vector<Tensor> encoded, std::vector<std::vector<int>> prompts)
      : first_(networks.decoder ? networks.decoder : networks.whole),
        later_(networks.cached_decoder ? networks.cached_decoder : first_),
        has_cache_(later_->find({kPast})),
        prompts_(std::move(prompts)),
        carried_(std::move(encoded)),
        slots_(prompts_.size()) {
    std::iota(slots_.begin(), slots_.end(), 0);
    inputs_ = slots_;
  }

  void operator()(const std::vector<Prefix>& prefixes, Matrix& scores) {
    reorder(prefixes);
    const bool uses_cache = has_cache_ && !prefixes[0].tokens.empty();
    Network& decoder = uses_cache ? *later_ : *first_;
    std::vector<Tensor> outputs = decoder.run(inputs_for(prefixes, decoder, uses_cache));
    const Tensor logits = in_memory(decoder.main_output(outputs, {"logits"}), DType::kFloat32);
    scores.resize(prefixes.size(), logits.shape.back());
    const std::size_t stride = logits.count() / prefixes.size();
    parallel_for(prefixes.size(), workers_for(prefixes.size()), [&](std::size_t row, std::size_t) {
      log_softmax(floats_of(logits).subspan((slots_[row] + 1) * stride - scores.columns, scores.columns), scores[row]);
    });
    for (Tensor& output : outputs) {
      // The cache of the encoder's output is made once.
      if (!has_cache_ || !output.name.starts_with(kPresent) || (uses_cache && contains(output.name, "encoder")))
        continue;
      output.name.replace(0, kPresent.size(), kPast);
      const auto old = std::ranges::find(carried_, output.name, &Tensor::name);
      (old == carried_.end() ? carried_.emplace_back() : *old) = in_memory(output, output.dtype);
    }
  }

 private:
  void reorder(const std::vector<Prefix>& prefixes) {
    constexpr std::size_t kFree = SIZE_MAX;
    const std::size_t count = prefixes.size();
    std::vector<std::size_t> slots(count, kFree);
    std::vector<std::size_t> sources(count, kFree);
    for (std::size_t row = 0; row < count; ++row) {
      const std::size_t parent = slots_[prefixes[row].parent];
      if (parent < count && sources[parent] == kFree) slots[row] = sources[parent] = parent;
    }
    std::vector<std::size_t> inputs(count);
    for (std::size_t row = 0, free = 0; row < count; ++row) {
      while (free < count && sources[free] != kFree) ++free;
      if (slots[row] == kFree) sources[slots[row] = free] = slots_[prefixes[row].parent];
      inputs[slots[row]] = prefixes[row].input;
    }
    // The encoder's outputs are the caller's, and so are copied before any row is overwritten.
    const bool in_place = count <= slots_.size() && !prefixes[0].tokens.empty();
    // What is replaced belongs to the runtime, and is let go of on this thread.
    const std::vector<Tensor> before = carried_;
    parallel_for(carried_.size(), workers_for(count), [&](std::size_t i, std::size_t) {
      Tensor& tensor = carried_[i];
      if (!in_place) {
        tensor = gathered(tensor, sources);
        return;
      }
      const bool same_for_an_input = contains(tensor.name, "encoder");
      const std::size_t size = tensor.source->size() / slots_.size();
      auto* memory = const_cast<std::byte*>(tensor.source->resident());
      for (std::size_t slot = 0; slot < count; ++slot) {
        if (sources[slot] != slot && !(same_for_an_input && inputs[slot] == inputs_[slot]))
          std::memcpy(memory + slot * size, memory + sources[slot] * size, size);
      }
      if (count < slots_.size()) tensor.source = borrowed_source({memory, count * size}, tensor.source);
      tensor.shape[0] = static_cast<std::int64_t>(count);
    });
    slots_ = std::move(slots);
    inputs_ = std::move(inputs);
  }

  std::vector<Tensor> inputs_for(const std::vector<Prefix>& prefixes, const Network& decoder, bool uses_cache) const {
    std::vector<std::vector<int>> ids(prefixes.size());
    std::vector<std::vector<int>> mask(ids.size());
    std::vector<std::vector<int>> positions(ids.size());
    std::size_t longest_prompt = 0;
    for (const auto& prompt : prompts_) longest_prompt = std::max(longest_prompt, prompt.size());
    for (std::size_t row = 0; row < prefixes.size(); ++row) {
      const std::vector<int>& prompt = prompts_[prefixes[row].input];
      const std::size_t slot = slots_[row];
      // Prompts are padded on the left, so that all end together.
      mask[slot].resize(longest_prompt - prompt.size());
      ids[slot] = positions[slot] = mask[slot];
      for (const auto* part : {&prompt, &prefixes[row].tokens})
        ids[slot].insert(ids[slot].end(), part->begin(), part->end());
      for (int position = 0; positions[slot].size() < ids[slot].size(); ++position) positions[slot].push_back(position);
      mask[slot].resize(ids[slot].size(), 1);
      if (uses_cache)
        std::tie(ids[slot], positions[slot]) =
            std::pair(std::vector{ids[slot].back()}, std::vector{positions[slot].back()});
    }
    std::vector<Tensor> inputs = carried_;
    inputs.insert(
        inputs.end(),
        {id_tensor("input_ids", ids), id_tensor("attention_mask", mask), id_tensor("position_ids", positions),
         integer_tensor("use_cache_branch", {1}, {uses_cache}),
         integer_tensor("cache_position", {std::ssize(positions[0])}, {positions[0].begin(), positions[0].end()})});
    for (const Port& port : decoder.ports()) {
      if (uses_cache || !port.name.starts_with(kPast) || !port.shape) continue;
      Shape empty = *port.shape;
      std::ranges::replace(empty, -1, 0);
      empty.at(0) = std::ssize(ids);
      inputs.push_back(float_tensor(port.name, empty, {}));
    }
    return inputs;
  }

  std::shared_ptr<Network> first_;
  std::shared_ptr<Network> later_;
  bool has_cache_;
  std::vector<std::vector<int>> prompts_;
  std::vector<Tensor> carried_;
  /// For each row of the last call, its slot; and for each slot, its input.
  std::vector<std::size_t> slots_;
  std::vector<std::size_t> inputs_;
};

}  // namespace

Step optimum_step(const Networks& networks, std::vector<Tensor> encoded, std::vector<std::vector<int>> prompts) {
  return CachingDecoder(networks, std::move(encoded), std::move(prompts));
}

}  // namespace tensorkeep
