#include "checkpoint/element.hpp"

#include <algorithm>
#include <array>

#include "base/error.hpp"
#include "checkpoint/json.hpp"

namespace sw::checkpoint {
namespace {

constexpr std::array kTypes{
    ElementType{"F32", 4, DType::float32},
    ElementType{"F16", 2, DType::float16},
    ElementType{"BF16", 2, DType::bfloat16},
    ElementType{"F64", 8, DType::float64},
    ElementType{"I32", 4, DType::int32},
    ElementType{"I64", 8, DType::int64},
    ElementType{"U8", 1, DType::uint8},
    ElementType{"BOOL", 1, DType::boolean},
    ElementType{"I8", 1, DType::int8},
    ElementType{"I16", 2, std::nullopt},
    ElementType{"U16", 2, std::nullopt},
    ElementType{"U32", 4, DType::uint32},
    ElementType{"U64", 8, DType::uint64},
    ElementType{"C64", 8, std::nullopt},
    ElementType{"F8_E4M3", 1, DType::float8_e4m3},
    ElementType{"F8_E5M2", 1, DType::float8_e5m2},
};

std::string list_of(const Shape& shape) {
  return cat("[", joined(shape, ", ", [](std::size_t extent) { return cat(extent); }), "]");
}

}  // namespace

ElementType element_type(DType type) {
  return *std::find_if(kTypes.begin(), kTypes.end(),
                       [&](const ElementType& known) { return known.dtype == type; });
}

std::optional<ElementType> element_type(std::string_view name) {
  for (const ElementType& known : kTypes) {
    if (known.name == name) return known;
  }
  return std::nullopt;
}

std::optional<std::size_t> checked_count(const Shape& shape) {
  if (shape.size() > kMaxDimensions) return std::nullopt;
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  std::size_t count = 1;
  for (const std::size_t extent : shape) {
    if (extent > kMaxElements / count) return std::nullopt;
    count *= extent;
  }
  return count;
}

std::size_t ArrayType::count() const { return checked_count(shape).value(); }

std::string ArrayType::describe() const { return cat(element.name, " ", list_of(shape)); }

std::string ArrayType::json_members() const {
  return cat(R"("dtype": ")", element.name, R"(", "shape": )", list_of(shape));
}

ElementType ElementType::from_json(const Json& object) {
  const std::string name = object["dtype"].text();
  const std::optional<ElementType> element = element_type(name);
  if (!element) object.reject(cat("has the unknown type ", quote(name)));
  return *element;
}

ArrayType ArrayType::from_json(const Json& object) {
  const ElementType element = ElementType::from_json(object);
  Shape shape;
  object["shape"].for_items([&](const Json& extent) {
    if (shape.size() == kMaxDimensions) object.reject("has more than 16 dimensions");
    shape.push_back(extent.count(kMaxElements));
  });
  if (!checked_count(shape)) object.reject("has more than 2^48 elements");
  return {element, shape};
}

}  // namespace sw::checkpoint
