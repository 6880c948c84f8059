#pragma once

// Decoding speech, generating text and synthesizing speech. Link tensorkeep::search for these.

#include "tensorkeep/inference/speech/athena_config.h"
#include "tensorkeep/inference/speech/error_rates.h"
#include "tensorkeep/inference/speech/synthesizer.h"
#include "tensorkeep/inference/speech/transcriber.h"
#include "tensorkeep/inference/text/generator.h"
#include "tensorkeep/search/transducer.h"
#include "tensorkeep/tensorkeep.h"
