#include "frontend/report/html.h"

#include "containers/json.h"
#include "io/paths.h"
#include "tensorkeep/core/text.h"

namespace tensorkeep::html {
namespace {

std::string element(std::string_view tag, std::string_view content, std::string_view css_class) {
  const std::string attribute = css_class.empty() ? "" : text(R"( class="{}")", css_class);
  return text("<{0}{1}>{2}</{0}>", tag, attribute, escaped(content));
}

}  // namespace

std::string escaped(std::string_view raw) {
  std::string result;
  for (const char c : printable(contains(raw, "://") ? without_credentials(raw) : raw)) {
    if (contains("&<>\"'", {&c, 1})) {
      result += text("&#{};", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result;
}

std::string json_string(std::string_view raw) { return replace_all(to_json(printable(raw)), "<", "\\u003c"); }

std::string message(std::string_view said, std::string_view css_class) {
  return element("p", replace_all(said, "\n  hint: ", "; "), css_class) + "\n";
}

std::string command(std::string_view line) {
  return text(R"(<div class="command">{}<button type="button" class="copy">Copy</button></div>)"
              "\n",
              element("code", line, ""));
}

std::string tile(std::string_view label, std::string_view figure, std::string_view css_class) {
  return text("<div>{}{}</div>", escaped(label), element("b", figure, css_class));
}

std::string heading_cell(std::string_view content, std::string_view css_class) {
  return element("th", content, css_class);
}

std::string cell(std::string_view content, std::string_view css_class) { return element("td", content, css_class); }

std::string table(std::string_view name, std::string_view headings_html, const std::vector<std::string>& rows_html) {
  std::string body;
  for (const std::string& row : rows_html) body += text("<tr>{}</tr>\n", row);
  return text(R"(<div class="scroll" data-name="{}" tabindex="0"><table><thead><tr>{}</tr></thead><tbody>)"
              "\n{}</tbody></table></div>\n",
              name, headings_html, body);
}

}  // namespace tensorkeep::html
