#pragma once

// Decoding speech, generating text and synthesizing speech. Link tensorkeep::search for these.

#include "tensorkeep/tasks/speech/athena_config.h"
#include "tensorkeep/tasks/speech/error_rates.h"
#include "tensorkeep/tasks/speech/synthesizer.h"
#include "tensorkeep/tasks/speech/transcriber.h"
#include "tensorkeep/tasks/text/generator.h"
#include "tensorkeep/tensorkeep.h"
