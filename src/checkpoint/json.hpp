// JSON from files that may be damaged or hostile: parsing is bounded, and every access is checked.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace sw::checkpoint {

inline constexpr std::size_t kMaxJsonBytes = std::size_t{64} << 20;
inline constexpr std::size_t kMaxJsonValues = std::size_t{1} << 22;
inline constexpr std::size_t kMaxJsonDepth = 32;

// A value in a document. Asking for what it isn't refuses the checkpoint, and says where.
class Json {
 public:
  // `source` names the text in errors.
  static Json parse(std::string_view text, const std::string& source);

  [[nodiscard]] bool has(const char* key) const;
  [[nodiscard]] Json operator[](const char* key) const;
  void for_members(const std::function<void(const std::string&, const Json&)>& visit) const;
  void for_items(const std::function<void(const Json&)>& visit) const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  // An integer from 0 to `limit`.
  [[nodiscard]] std::size_t count(std::size_t limit) const;

  // Refuses the checkpoint with "<where> <complaint>".
  [[noreturn]] void reject(const std::string& complaint) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string where);
  [[nodiscard]] Json child(const nlohmann::json& value, const std::string& step) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string where_;
};

// A JSON string. Text that is not UTF-8 is a bad argument.
std::string to_json(std::string_view text);

// The text of `value`, with a line for each member of an object and each item of a list. Nothing
// inside an item is broken up or indented, since that would multiply a large document's size.
std::string dump_lines(const nlohmann::ordered_json& value);

// Joins write(item) for each of `items`.
template <class Items, class Write>
std::string joined(const Items& items, std::string_view separator, const Write& write) {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += before;
    text += write(item);
    before = separator;
  }
  return text;
}

// Text from a file, quoted and cut to a length that suits a message.
std::string quote(std::string_view text);

}  // namespace sw::checkpoint
