#include "checkpoint/json.hpp"

#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/file.hpp"

namespace sw::checkpoint {
namespace {

constexpr std::size_t kMaxQuotedBytes = 300;

// Bounds the tree before any of it is built. The parser finds every other fault.
void check_limits(std::string_view text, const std::string& source) {
  std::size_t depth = 0;
  std::size_t values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
      continue;
    }
    in_string = c == '"';
    const bool opens = c == '[' || c == '{';
    if ((c == ']' || c == '}') && depth > 0) --depth;
    if (opens && ++depth > kMaxJsonDepth) {
      refuse(source, " is nested deeper than the limit of ", kMaxJsonDepth);
    }
    if ((opens || c == ',') && ++values > kMaxJsonValues) {
      refuse(source, " has more than the limit of ", kMaxJsonValues, " values");
    }
  }
}

// `line` is the line feed and the indentation that come before each part of `value`.
std::string dump_lines(const nlohmann::ordered_json& value, const std::string& line) {
  if (!value.is_structured() || value.empty()) return value.dump();
  const auto write = [&](const auto& part) {
    if (value.is_array()) return line + part.value().dump();
    return line + to_json(part.key()) + ": " + dump_lines(part.value(), line + " ");
  };
  const std::string parts = joined(value.items(), ",", write);
  return value.is_array() ? "[" + parts + "]" : "{" + parts + "}";
}

}  // namespace

Json::Json(std::shared_ptr<const nlohmann::json> value, std::string where)
    : value_(std::move(value)), where_(std::move(where)) {}

Json Json::parse(std::string_view text, const std::string& source) {
  check_limits(text, source);
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(text)), source + ": $"};
  } catch (const nlohmann::json::parse_error& error) {
    if (error.byte > text.size()) refuse(source, " is truncated: its JSON ends early");
    refuse(source, " is damaged: it is not JSON at byte ", error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    refuse(source, " is damaged: it holds a number that is out of range");
  }
}

Json Json::child(const nlohmann::json& value, const std::string& step) const {
  return {{value_, &value}, where_ + step};
}

bool Json::has(const char* key) const { return value_->contains(key); }

Json Json::operator[](const char* key) const {
  if (!has(key)) reject(cat("has no \"", key, "\""));
  return child(value_->at(key), cat(".", key));
}

void Json::for_members(const std::function<void(const std::string&, const Json&)>& visit) const {
  if (!value_->is_object()) reject("is not an object");
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    visit(key, child(value, cat("[", quote(key), "]")));
  }
}

void Json::for_items(const std::function<void(const Json&)>& visit) const {
  if (!value_->is_array()) reject("is not an array");
  for (std::size_t i = 0; i < value_->size(); ++i) visit(child((*value_)[i], cat("[", i, "]")));
}

const std::string& Json::text() const {
  if (!value_->is_string()) reject("is not a string");
  return value_->get_ref<const std::string&>();
}

bool Json::flag() const {
  if (!value_->is_boolean()) reject("is not true or false");
  return value_->get<bool>();
}

double Json::number() const {
  if (!value_->is_number()) reject("is not a number");
  return value_->get<double>();
}

std::size_t Json::count(std::size_t limit) const {
  if (!value_->is_number_unsigned() || value_->get<std::size_t>() > limit) {
    reject(cat("is not an integer from 0 to ", limit));
  }
  return value_->get<std::size_t>();
}

void Json::reject(const std::string& complaint) const { refuse(where_, " ", complaint); }

std::string to_json(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error&) {
    fail(SW_ERROR_ARGUMENT, "the name ", quote(text), " is not UTF-8");
  }
}

std::string dump_lines(const nlohmann::ordered_json& value) { return dump_lines(value, "\n "); }

std::string quote(std::string_view text) {
  const nlohmann::json head = text.substr(0, kMaxQuotedBytes);
  return head.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) +
         (text.size() > kMaxQuotedBytes ? "..." : "");
}

}  // namespace sw::checkpoint
