#pragma once

#include <map>
#include <set>
#include <string>

#include "graph/graph.h"

// Takes out of a graph what is there only for training.

namespace tensorkeep::tf {

/// Whether a node is a boolean placeholder named as training switches are: "is_training", "keras_learning_phase".
bool is_training_switch(const Node& node);

/// The dropout and batch normalisation nodes of a frozen graph that act as in training, whatever is fed.
std::vector<std::string> stuck_in_training(const Graph& graph);

/// The placeholders whose defaults leave a dropout on, each with the value that turns it off: 1 for a probability of
/// keeping, 0 for a rate.
std::map<std::string, double> defaults_that_drop_out(const Graph& graph);

/// Gives placeholders fixed values, and removes the branches that can then never run, of both kinds of
/// conditional. `outputs` are re-pointed if their nodes change.
void fold_switches(Graph& graph, const std::map<std::string, Tensor>& values, std::vector<Ref>& outputs);

/// Cuts the control edges that make outputs wait for updates of batch normalisation's moving statistics.
void detach_statistics_updates(Graph& graph);

/// Splices out Identity, StopGradient and CheckNumerics, unless they are in `kept` or take part in a control edge.
void splice_out_identities(Graph& graph, const std::set<std::string>& kept);

}  // namespace tensorkeep::tf
