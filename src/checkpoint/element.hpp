// Element types and shapes as safetensors spells them. It knows more types than the library trains.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"

namespace sw::checkpoint {

class Json;

inline constexpr std::size_t kMaxDimensions = 16;
inline constexpr std::size_t kMaxElements = std::size_t{1} << 48;

struct ElementType {
  std::string_view name = "U8";
  std::size_t bytes = 1;
  std::optional<DType> dtype = DType::uint8;

  [[nodiscard]] bool is_float() const { return dtype && sw::is_float(*dtype); }
  [[nodiscard]] bool converts_to(const ElementType& other) const {
    return *this == other || (is_float() && other.is_float());
  }
  // Reads the member "dtype".
  static ElementType from_json(const Json& object);
  bool operator==(const ElementType&) const = default;
};

ElementType element_type(DType type);
std::optional<ElementType> element_type(std::string_view name);

using Shape = std::vector<std::size_t>;

// Empty past kMaxDimensions or kMaxElements.
std::optional<std::size_t> checked_count(const Shape& shape);

struct ArrayType {
  ElementType element;
  Shape shape;

  [[nodiscard]] std::size_t count() const;
  [[nodiscard]] std::size_t bytes() const { return count() * element.bytes; }
  // F32 [2, 3]
  [[nodiscard]] std::string describe() const;
  // "dtype": "F32", "shape": [2, 3]
  [[nodiscard]] std::string json_members() const;
  static ArrayType from_json(const Json& object);
  bool operator==(const ArrayType&) const = default;
};

}  // namespace sw::checkpoint
