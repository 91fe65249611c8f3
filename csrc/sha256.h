#pragma once

#include <cstdint>
#include <istream>
#include <string>

namespace porosx {

// The SHA-256 of the next `size` bytes of a stream, in lower-case hexadecimal.
std::string sha256(std::istream& stream, std::uint64_t size);

}  // namespace porosx
