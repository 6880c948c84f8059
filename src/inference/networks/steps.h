#pragma once

#include "tensorkeep/inference/networks/networks.h"
#include "tensorkeep/search/attention.h"

// Decoders, as the step functions that searches take.

namespace tensorkeep {

/// Runs a decoder graph on `history`, whose rows all answer the one input that `encoded` came from.
/// Its other inputs are found by their names: the encoder's outputs, their length, and the step.
std::vector<Tensor> run_decoder(Network& decoder, const std::vector<Tensor>& encoded, Tensor history);

/// The input of a decoder graph that takes what it has given so far.
const Port& history_port(const Network& decoder);

/// For a graph that takes all tokens so far. `encoded` has the encoder's outputs for each input, unpadded; for a
/// language model, nothing. `prompts` has the tokens that each input's sequences start with.
Step graph_step(std::shared_ptr<Network> decoder, std::vector<std::vector<Tensor>> encoded,
                std::vector<std::vector<int>> prompts);

/// For a decoder as Optimum exports it, with its key-value cache if it has one. `encoded` has a row for each input:
/// "encoder_hidden_states" and "encoder_attention_mask". Good for one search.
Step optimum_step(const Networks& networks, std::vector<Tensor> encoded, std::vector<std::vector<int>> prompts);

}  // namespace tensorkeep
