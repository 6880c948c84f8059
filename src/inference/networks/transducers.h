#pragma once

#include "tensorkeep/inference/networks/networks.h"
#include "tensorkeep/search/transducer.h"

// A transducer's networks, as its search takes them. `encoded` has a row a frame. Both refer to `networks`.

namespace tensorkeep {

/// icefall's: the decoder sees the last `context` tokens, which at first are -1s and then the blank.
std::unique_ptr<Transducer> stateless_transducer(const Networks& networks, Matrix encoded, std::size_t context,
                                                 int blank);

/// NeMo's: the decoder takes a token and its states, at first the blank and zeros. It may be inside the joiner.
std::unique_ptr<Transducer> recurrent_transducer(const Networks& networks, Matrix encoded, int blank);

}  // namespace tensorkeep
