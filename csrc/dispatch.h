#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace gpt2 {

// The builds of the kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Throws std::invalid_argument unless the name is among them.
const Kernels& kernels_named(const std::string& name);

}  // namespace gpt2
