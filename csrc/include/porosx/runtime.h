// Linking libporosx_runtime is enough for torch::jit::load to read a file that porosx.save wrote.
// This header has the few things that a program may want besides.
#pragma once

#include <cstdint>
#include <string>

namespace porosx {

// Throws std::runtime_error unless the file is whole, unaltered, and of a format that this runtime knows.
// torch::jit::load checks none of this, so call it first.
void check_file(const std::string& path);

// How often a segment has run, in this process.
struct Stats {
  std::int64_t engine_calls;
  std::int64_t fallback_calls;  // In PyTorch, because its engine is missing or refused the inputs.
};

Stats stats();

}  // namespace porosx
