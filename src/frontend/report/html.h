#pragma once

#include <string>
#include <string_view>
#include <vector>

// Small pieces of HTML. Parameters named `html` are taken as they are; all other text is escaped.

namespace tensorkeep::html {

/// Makes any bytes plain text, inside an element or a quoted attribute. Credentials in URLs are blanked out.
std::string escaped(std::string_view raw);
/// A JSON string that is safe inside a script element.
std::string json_string(std::string_view raw);

/// A note or an error of the library, with its hint, as a paragraph.
std::string message(std::string_view said, std::string_view css_class = "note");
/// A line for a shell, to be copied.
std::string command(std::string_view line);
std::string tile(std::string_view label, std::string_view figure, std::string_view css_class = "");

std::string heading_cell(std::string_view content, std::string_view css_class = "");
std::string cell(std::string_view content, std::string_view css_class = "");
/// It scrolls within the page. A live page finds it again by `name`, to keep its place.
std::string table(std::string_view name, std::string_view headings_html, const std::vector<std::string>& rows_html);

}  // namespace tensorkeep::html
