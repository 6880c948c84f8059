#pragma once

#include <string>
#include <string_view>

// Locations are plain strings, so that a path and a URL are handled alike.

namespace tensorkeep {

std::string join_path(std::string_view folder, std::string_view name);
/// "." for a bare name.
std::string folder_of(std::string_view path);
std::string base_name(std::string_view path);
/// In lower case, with its dot; or empty.
std::string extension_of(std::string_view path);
std::string without_suffix(std::string_view path, std::string_view suffix);
/// "a/b" for "./a//b". It leaves "..", which may follow a link, and URLs.
std::string without_dots(std::string_view path);
/// Spells out the home folder in "~" and "~/a", as a shell does.
std::string with_home(std::string_view path);
bool is_url(std::string_view path);
/// With the passwords and queries of any URLs in it blanked out.
std::string without_credentials(std::string_view message);

/// Joins a path that a file's content names. Throws Error if it would leave `folder`.
std::string path_inside(std::string_view folder, std::string_view relative);

}  // namespace tensorkeep
