// One of RTNeural's compile-time layers, behind the two functions that an export has.
// Define LAYER, LOAD, INPUTS and OUTPUTS, as in LSTMLayerT, loadLSTM, 1 and 16.

#include <RTNeural/RTNeural.h>

#include <algorithm>

static RTNeural::ModelT<float, INPUTS, OUTPUTS, RTNeural::LAYER<float, INPUTS, OUTPUTS>> model;

extern "C" void load(const char *state_dict) {
    RTNeural::torch_helpers::LOAD<float>(nlohmann::json::parse(state_dict), "", model.get<0>());
}

extern "C" void reset() { model.reset(); }

__attribute__((noinline)) static void process(const float *x, float *y, size_t frames) {
    for (; frames > 0; --frames, x += INPUTS, y += OUTPUTS) {
        model.forward(x);
        std::copy_n(model.getOutputs(), OUTPUTS, y);
    }
}

extern "C" void run(const float *x, float *y, size_t frames, size_t block) {
    for (size_t done = 0; done < frames; done += block)
        process(x + done * INPUTS, y + done * OUTPUTS, block);
}
